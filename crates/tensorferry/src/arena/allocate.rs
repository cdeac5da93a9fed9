//! Allocating blocks, and growing the arena when none fits.

use super::hold::PER_STEP;
use super::{Group, Hold, Ledger, Span, flight, janitor, loans, parking};
use crate::cuda::{self, Gpu};
use crate::error::{During, size};
use crate::os::{self, Handle};
use crate::shared::{Exhausted, Id, Space, Tx, UNIT};
use crate::testing::kill_point;
use crate::{Error, Result, Wait};

/// Sizes are 32-bit counts of units, and a segment is rounded up from its block.
const MAX_BLOCK: usize = 1 << 39;

/// A new block.
pub(crate) struct Allocation {
    hold: Hold,
    pub span: Span,
    /// How many of its leading bytes may have pages already.
    pub warm: usize,
}

impl Allocation {
    pub fn into_parts(self) -> (Hold, Span) {
        (self.hold, self.span)
    }
}

type Outcome = Result<(Hold, usize), Exhausted>;

impl Group {
    /// Allocates a block for a tensor, on `gpu` or else on the host.
    pub(crate) fn allocate_on(&self, gpu: Option<&'static Gpu>, len: usize, wait: &Wait<'_>) -> Result<Allocation> {
        let Some(gpu) = gpu else { return self.allocate(Space::HOST, len, wait) };
        let tx = self.member.begin(wait)?;
        let space = tx.gpu_space(gpu.uuid).map_err(table_full)?;
        tx.commit();
        let allocation = self.allocate(space, len, wait)?;
        allocation.hold.open_to(gpu)?;
        Ok(allocation)
    }

    pub(crate) fn allocate(&self, space: Space, len: usize, wait: &Wait<'_>) -> Result<Allocation> {
        let units = units_for(len)?;
        let mut reclaimed = false;
        let (hold, warm) = loop {
            let outcome = match self.cut(units, wait, |tx| tx.find_extent(space, units))? {
                Err(Exhausted::Extents) => self.grow(space, units, reclaimed, wait)?,
                outcome => outcome,
            };
            match outcome {
                Ok(block) => break block,
                Err(exhausted @ Exhausted::Table(_)) if reclaimed => return Err(table_full(exhausted)),
                Err(exhausted) if reclaimed => return Err(self.out_of_memory(Ok(space), len, exhausted, wait)),
                Err(exhausted) => self.reclaim(space, exhausted, wait)?,
            }
            reclaimed = true;
        };
        kill_point("allocated");
        if warm < len {
            self.keep_within_budget(space, wait)?;
        }
        Ok(Allocation { span: hold.span(wait)?, hold, warm })
    }

    /// As [`Self::allocate_on`] for each of `lens`, in few transactions.
    pub(crate) fn allocate_all(
        &self,
        gpu: Option<&'static Gpu>,
        lens: &[usize],
        wait: &Wait<'_>,
    ) -> Result<Vec<Allocation>> {
        let mut blocks = Vec::with_capacity(lens.len());
        while let [len, rest @ ..] = &lens[blocks.len()..] {
            // This one can make room, or say why there is none.
            let first = self.allocate_on(gpu, *len, wait)?;
            let (space, mut opened, mut is_cold) = (first.hold.space(), first.hold.segment(), false);
            blocks.push(first);
            for ((hold, warm), len) in
                self.cut_what_fits(space, &rest[..rest.len().min(PER_STEP)], wait)?.into_iter().zip(rest)
            {
                let span = hold.span(wait)?;
                if let Some(gpu) = gpu.filter(|_| hold.segment() != opened) {
                    opened = hold.segment();
                    hold.open_to(gpu)?;
                }
                is_cold |= warm < *len;
                blocks.push(Allocation { hold, span, warm });
            }
            if is_cold {
                self.keep_within_budget(space, wait)?;
            }
        }
        Ok(blocks)
    }

    /// Cuts and holds blocks for as many of the first `lens` as there is room for.
    fn cut_what_fits(&self, space: Space, lens: &[usize], wait: &Wait<'_>) -> Result<Vec<(Hold, usize)>> {
        if lens.is_empty() {
            return Ok(Vec::new());
        }
        self.retry(wait, || {
            Ledger::with(|ledger| {
                let (seat, tx, mut cut) = (self.member.seat()?, self.try_begin()?, Vec::with_capacity(lens.len()));
                for units in lens.iter().map_while(|len| units_for(*len).ok()) {
                    let Ok(extent) = tx.find_extent(space, units) else { break };
                    // A cut that fails is half made, so all are undone.
                    let Ok(fresh) = tx.cut(extent, units) else { return Ok(Vec::new()) };
                    tx.hold(seat, fresh.id);
                    cut.push(fresh);
                }
                tx.commit();
                Ok(cut.into_iter().map(|fresh| (ledger.adopt(self, fresh.id), fresh.warm)).collect())
            })
        })
    }

    /// Follows a block with new pages. Free pages that fit nothing must not take the resident size past the budget.
    fn keep_within_budget(&self, space: Space, wait: &Wait<'_>) -> Result<()> {
        if space.is_host() && self.member.begin(wait).map(|tx| tx.resident() > tx.budget())? {
            self.member.settle(true, wait)?;
        }
        Ok(())
    }

    /// Gives `handle` to the keeper, which keeps it open for as long as the block returned lives.
    pub(crate) fn attach(&self, handle: &Handle, bears_for: Option<u128>, wait: &Wait<'_>) -> Result<Hold> {
        let (key, _link) = self.member.deposit(handle, wait)?;
        Ok(self.cut(1, wait, |tx| tx.add_handle(key, bears_for))?.map_err(table_full)?.0)
    }

    /// Cuts a block from the extent that `find` picks, and holds it.
    fn cut(&self, units: u32, wait: &Wait<'_>, find: impl Fn(&Tx<'_>) -> Result<Id, Exhausted>) -> Result<Outcome> {
        self.retry(wait, || {
            Ledger::with(|ledger| {
                let (seat, tx) = (self.member.seat()?, self.try_begin()?);
                Ok(find(&tx).and_then(|extent| tx.cut(extent, units)).map(|fresh| {
                    tx.hold(seat, fresh.id);
                    tx.commit();
                    (ledger.adopt(self, fresh.id), fresh.warm)
                }))
            })
        })
    }

    /// Adds a segment and cuts a block from it. With `tight`, the segment has no room for more.
    fn grow(&self, space: Space, units: u32, tight: bool, wait: &Wait<'_>) -> Result<Outcome> {
        let gpu = self.gpu_of(space, wait)?;
        let capacity = self.member.begin(wait)?.heap(space).capacity.get() as usize;
        // Segments start small where they cost memory while unused.
        let least = |sparse: usize| if os::COMMITS_UP_FRONT { sparse / 16 } else { sparse };
        let len = match space {
            Space::HOST => segment(units, (capacity / 4).max(least(32 << 20)), tight),
            Space::QUEUE => segment(units, capacity.max(least(4 << 20)), tight),
            Space::FENCE => segment(units, capacity.max(256 << 10), tight),
            _ => gpu_segment(units, capacity, tight),
        };
        let (handle, len) = wait.detached(|| match gpu {
            Some(gpu) => {
                let len = len.next_multiple_of(gpu.granularity()?);
                cuda::create_memory(gpu, len).map(|handle| (handle.ok_or(Exhausted::Extents), len))
            }
            None => {
                let len = len.next_multiple_of(os::page_size());
                match os::create_memory(len) {
                    Err(error) if os::is_out_of_commit(&error) => Ok((Err(Exhausted::Commit), len)),
                    created => created.map(|handle| (Ok(handle), len)).during("create shared memory"),
                }
            }
        })?;
        let handle = match handle {
            Ok(handle) => handle,
            Err(exhausted) => return Ok(Err(exhausted)),
        };
        kill_point("created a segment");
        let (key, _link) = self.member.deposit(&handle, wait)?;
        self.cut(units, wait, |tx| match tx.find_extent(space, units) {
            Err(Exhausted::Extents) => tx.add_segment(space, key, (len / UNIT) as u32),
            // Someone else has made room meanwhile, or used up the budget.
            found => found,
        })
    }

    /// Frees all that can be freed without anyone's help, ahead of a last try.
    fn reclaim(&self, space: Space, exhausted: Exhausted, wait: &Wait<'_>) -> Result<()> {
        if space.is_gpu() {
            flight::land_all(wait)?;
        }
        parking::drain_for(parking::PATIENCE, wait);
        self.do_chores(wait);
        loans::review(true);
        let retirements = self.control().retirements.get();
        self.member.settle(exhausted != Exhausted::Budget, wait)?;
        self.unmap_retired(wait);
        if (space.is_gpu() || exhausted == Exhausted::Commit) && self.control().retirements.get() != retirements {
            // The memory is back once the other members' janitors have unmapped it too.
            wait.detached(|| std::thread::sleep(3 * janitor::PERIOD));
        }
        Ok(())
    }
}

impl Hold {
    /// A duplicate of the handle of its segment, or of the one that [`Group::attach`] made this block for.
    pub fn attachment(&self, wait: &Wait<'_>) -> Result<Handle> {
        self.group.handle_of(self.group.control().segment_of(self.id).key.get(), wait)
    }
}

pub(super) fn units_for(len: usize) -> Result<u32> {
    if len > MAX_BLOCK {
        let (len, most) = (size(len as u64), size(MAX_BLOCK as u64));
        return Err(Error::OutOfMemory(format!("cannot allocate {len}: one block can be at most {most}")));
    }
    Ok(len.div_ceil(UNIT).max(1) as u32)
}

/// The bytes in a new segment for blocks of `units`: near `target`, which grows with the arena to keep segments few.
fn segment(units: u32, target: usize, tight: bool) -> usize {
    let block = units as usize * UNIT;
    if tight { block } else { block * (target.min(MAX_BLOCK) / block).max(1) }
}

pub(super) fn gpu_segment(units: u32, capacity: usize, tight: bool) -> usize {
    segment(units, (capacity / 8).max(16 << 20), tight)
}

pub(crate) fn table_full(exhausted: Exhausted) -> Error {
    if exhausted == Exhausted::Commit {
        return Error::OutOfMemory(format!(
            "cannot grow the group's tables: {}. {}",
            os::OUT_OF_COMMIT,
            crate::error::COMMIT_REMEDY
        ));
    }
    let what = if let Exhausted::Table(what) = exhausted { what } else { "blocks" };
    Error::OutOfMemory(format!(
        "this tensorferry group has no room for more {what}; drop some tensors, or read some messages"
    ))
}
