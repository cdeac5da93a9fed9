//! The Rust interface between real processes. This program is its own children, and their keeper.

use std::process::{Child, Command};
use std::time::Duration;

use tensorferry::{DType, Device, Error, Group, Item, Queue, Result, Sending, Tensor, Ticket, Wait, stats};

const COUNT: u32 = 300;

fn patient() -> Wait<'static> {
    Wait::timeout(Duration::from_secs(60))
}

fn numbered(number: u32) -> Result<Item> {
    let len = [1, 1000, 100_000][number as usize % 3];
    Tensor::from_vec(vec![number; len], &[len]).map(Item::from)
}

fn take(queue: &Queue) -> Result<(Vec<u8>, Tensor)> {
    let mut message = queue.get(&patient())?;
    Ok((message.body.to_vec(), message.items.remove(0).into_tensor().expect("a tensor")))
}

fn start(role: &str, queue: &Queue) -> Result<Child> {
    let ticket = Ticket::new(&queue.clone().into(), None, &patient())?;
    Ok(Command::new(std::env::current_exe().unwrap()).args(["--child", role, &ticket.to_string()]).spawn().unwrap())
}

fn child(role: &str, ticket: &str) -> Result<()> {
    let Item::Queue(queue) = ticket.parse::<Ticket>()?.open(&patient())? else { panic!("not a queue") };
    if role == "increment" {
        // SAFETY: the tensor is one u32, which the parent reads only after this process has ended.
        unsafe { *take(&queue)?.1.data_ptr().cast::<u32>() += 1 };
        return Ok(());
    }
    (0..COUNT).try_for_each(|number| queue.put(role.as_bytes(), &[numbered(number)?], Sending::Copy, &patient()))
}

fn each_producers_messages_arrive_in_order() -> Result<()> {
    let queue = Queue::new(4, &patient())?;
    let children = [start("0", &queue)?, start("1", &queue)?];
    let mut next = [0, 0];
    for _ in 0..2 * COUNT {
        let (sender, tensor) = take(&queue)?;
        let next = &mut next[usize::from(sender[0] - b'0')];
        assert_eq!(tensor.to_vec::<u32>()?, numbered(*next)?.into_tensor().unwrap().to_vec::<u32>()?);
        *next += 1;
    }
    assert!(children.into_iter().all(|mut child| child.wait().unwrap().success()));
    assert!(matches!(queue.get(&Wait::timeout(Duration::ZERO)), Err(Error::Timeout)));
    Ok(())
}

fn an_empty_tensor_goes_by_reference() -> Result<()> {
    let queue = Queue::new(0, &patient())?;
    let tensor = Tensor::empty(queue.group(), DType::UInt32, &[], Device::Cpu, &patient())?;
    queue.put(&[], &[tensor.clone().into()], Sending::Copy, &patient())?;
    // SAFETY: the tensor is one u32, and nobody has taken it yet.
    unsafe { tensor.data_ptr().cast::<u32>().write(41) };
    assert!(start("increment", &queue)?.wait().unwrap().success());
    assert_eq!(tensor.to_vec::<u32>()?, [42]);
    Ok(())
}

fn a_groups_budget_is_enforced() -> Result<()> {
    let queue = Queue::in_group(&Group::found(1 << 20, &patient())?, 0, &patient())?;
    let put = || queue.put(&vec![7; 600_000], &[], Sending::Copy, &patient());
    put()?;
    assert!(matches!(put(), Err(Error::OutOfMemory(text)) if text.contains("budget of 1.0 MiB")));
    assert_eq!(queue.get(&patient())?.body.len(), 600_000);
    put()
}

#[cfg(unix)]
fn fork_works_while_other_threads_are_inside_the_library() -> Result<()> {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    let (busy, results, stop) = (Queue::new(0, &patient())?, Queue::new(0, &patient())?, AtomicBool::new(false));
    let cycle = |number: u32| {
        busy.put(&[], &[numbered(number)?], Sending::Copy, &patient())?;
        let values = take(&busy)?.1.to_vec::<u32>()?;
        assert!(values.iter().all(|value| *value == values[0]));
        if number.is_multiple_of(64) { tensorferry::trim(&patient()) } else { Ok(()) }
    };
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..).take_while(|_| !stop.load(Relaxed)).try_for_each(cycle).unwrap());
        }
        let outcome = (0..COUNT).try_for_each(|number| {
            let mut status = -1;
            // SAFETY: the child uses only this library and the allocator, and leaves through `_exit`.
            unsafe {
                let pid = libc::fork();
                if pid == 0 {
                    libc::_exit(
                        cycle(number)
                            .and_then(|()| results.put(&[], &[numbered(number)?], Sending::Copy, &patient()))
                            .is_err()
                            .into(),
                    );
                }
                libc::waitpid(pid, &mut status, 0);
            }
            assert_eq!((status, take(&results)?.1.to_vec::<u32>()?[0]), (0, number));
            Ok(())
        });
        stop.store(true, Relaxed);
        outcome
    })
}

fn main() -> Result<()> {
    tensorferry::keeper::run_as_process()?;
    if let [_, "--child", role, ticket] =
        std::env::args().collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>()[..]
    {
        return child(role, ticket);
    }
    let tests = [
        each_producers_messages_arrive_in_order,
        an_empty_tensor_goes_by_reference,
        a_groups_budget_is_enforced,
        #[cfg(unix)]
        fork_works_while_other_threads_are_inside_the_library,
    ];
    for test in tests {
        test()?;
        assert_eq!(stats(&patient())?.host_bytes_in_use, 0);
    }
    println!("{} passed, 0 failed", tests.len());
    Ok(())
}
