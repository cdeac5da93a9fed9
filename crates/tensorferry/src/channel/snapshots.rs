//! The snapshots of a message that need blocks. They are allocated together, and copied together.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::arena::{Group, Holds};
use crate::cuda::Gpu;
use crate::shared::{Id, NONE};
use crate::tensor::{Batch, Tensor};
use crate::{Result, Wait};

/// Tensors that are all on the host or all on one GPU, each with its place among the message's claims.
#[derive(Default)]
pub(super) struct Snapshots<'a>(SmallVec<[(&'a Tensor, usize); 2]>);

impl<'a> Snapshots<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds `tensor`, and a claim that names no block yet.
    pub fn add(&mut self, tensor: &'a Tensor, claims: &mut SmallVec<[Id; 4]>) {
        self.0.push((tensor, claims.len()));
        claims.push(NONE);
    }

    /// Allocates the blocks and names them in `claims`. Returns the copies that fill them, and what keeps them.
    pub fn allocate(
        &self,
        group: &Group,
        gpu: Option<&'static Gpu>,
        claims: &mut [Id],
        wait: &Wait<'_>,
    ) -> Result<(Batch, Arc<Holds>)> {
        let lens: SmallVec<[usize; 4]> = self.0.iter().map(|(tensor, _)| tensor.layout().nbytes()).collect();
        let (mut batch, mut holds) = (Batch::with_capacity(lens.len()), Holds(Vec::with_capacity(lens.len())));
        for ((tensor, claim), block) in self.0.iter().zip(group.allocate_all(gpu, &lens, wait)?) {
            batch.add(tensor, &tensor.layout().packed(), block.span.address, block.warm);
            let (hold, _) = block.into_parts();
            claims[*claim] = hold.id;
            holds.0.push(hold);
        }
        Ok((batch, Arc::new(holds)))
    }

    /// What keeps the tensors alive.
    pub fn sources(&self) -> Vec<Tensor> {
        self.0.iter().map(|(tensor, _)| (*tensor).clone()).collect()
    }
}
