//! The two-process test of shared GPU memory, as its helper processes run it.
//!
//! It uses all that the shared transport does: export, import, a stream write, and a pattern that
//! each process writes for the other. Memory that was never exported must stay as it was.

use std::io::BufRead;
use std::time::Duration;

use crate::cuda::trial::{PASSED, SENDER};
use crate::error::During;
use crate::{DType, Device, Error, Item, Queue, Result, Sending, Tensor, Ticket, Wait, os};

/// Several of the GPU's pages.
const WORDS: usize = 2 << 20;
const TICKET: &str = "ticket ";

/// Plays the part that `role` describes, and prints how it went.
pub(crate) fn play(role: &str) {
    let outcome = match role.split(' ').collect::<Vec<_>>()[..] {
        [part, gpu, parent] if let (Ok(gpu), Ok(parent)) = (gpu.parse(), parent.parse()) => os::die_with(parent)
            .during("watch the parent")
            .and_then(|()| if part == SENDER { send(Device::Cuda(gpu)) } else { receive() }),
        _ => Err(Error::Invalid(format!("{role:?} is no part in the test"))),
    };
    println!("{}", outcome.unwrap_or_else(|error| error.to_string()));
}

/// No word is zero, and no two patterns share one.
fn pattern(number: u32) -> Result<Tensor> {
    Tensor::from_vec((0..WORDS as u32).map(|index| index << 2 | number).collect(), &[WORDS])
}

fn expect(tensor: &Tensor, number: u32, queue: &Queue, what: &str) -> Result<()> {
    let seen = tensor.copy_to(Device::Cpu, queue.group(), &Wait::forever())?.to_bytes()?;
    if seen == pattern(number)?.to_bytes()? {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{what} held {}",
        if seen.iter().all(|byte| *byte == 0) { "zeros" } else { "wrong values" }
    )))
}

fn send(device: Device) -> Result<String> {
    let wait = Wait::forever();
    let (queue, replies) = (Queue::new(0, &wait)?, Queue::new(0, &wait)?);
    let bystander = Tensor::unshared(queue.group(), pattern(3)?.layout().clone(), device, &wait)?;
    bystander.assign(&pattern(3)?, &wait)?;
    let shared = Tensor::empty(queue.group(), DType::UInt32, &[WORDS], device, &wait)?;
    shared.assign(&pattern(1)?, &wait)?;
    queue.put(&[], &[shared.clone().into(), replies.clone().into()], Sending::Copy, &wait)?;
    println!("{TICKET}{}", Ticket::new(&queue.clone().into(), None, &wait)?);
    replies.get(&wait)?;
    expect(&shared, 2, &queue, "memory that the other process had written")?;
    expect(&bystander, 3, &queue, "memory that was never exported")?;
    Ok(PASSED.into())
}

fn receive() -> Result<String> {
    let mut lines = std::io::stdin().lock().lines().map_while(Result::ok);
    let (wait, mut next) = (Wait::forever(), || lines.next().unwrap_or("one of its processes crashed".into()));
    let first = next();
    let Some(ticket) = first.strip_prefix(TICKET) else { return Ok(first) };
    let Item::Queue(queue) = ticket.parse::<Ticket>()?.open(&wait)? else { unreachable!("the ticket is a queue's") };
    let message = queue.get(&Wait::timeout(Duration::from_secs(10))).map_err(|error| match error {
        Error::Undeliverable { cause, .. } => *cause,
        Error::Timeout => Error::Invalid("a stream's write to host memory never came".into()),
        error => error,
    })?;
    let [Item::Tensor(shared), Item::Queue(replies)] = &message.items[..] else {
        unreachable!("the sender sent these")
    };
    expect(shared, 1, &queue, "imported memory")?;
    shared.assign(&pattern(2)?, &wait)?;
    replies.put(&[], &[], Sending::Copy, &wait)?;
    Ok(next())
}
