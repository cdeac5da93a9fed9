//! Tensors of a given size from a child process, through a queue and through a pipe.
//!
//! `python -m benchmarks sweep` drives it: each line of input names one of the two, and is answered
//! with a round's seconds and its number of messages.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use tensorferry::{Item, Queue, Result, Sending, Tensor, Ticket, Wait};

const OURS: &str = "tensorferry";

fn count(size: usize) -> usize {
    ((1 << 30) / size).min(200_000)
}

fn produce(size: usize, ticket: &str) -> Result<()> {
    let Item::Queue(queue) = ticket.parse::<Ticket>()?.open(&Wait::forever())? else { panic!("not a queue") };
    let (bytes, mut pipe) = (vec![1u8; size], std::io::stderr());
    let items = [Tensor::from_vec(bytes.clone(), &[size])?.into()];
    for name in std::io::stdin().lines().map(|line| line.unwrap()) {
        for _ in 0..count(size) {
            if name == OURS {
                queue.put(&[], &items, Sending::Copy, &Wait::forever())?
            } else {
                pipe.write_all(&bytes).unwrap()
            }
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let size = arguments.first().map_or(4096, |size| size.parse().expect("a size in bytes"));
    if let Some(ticket) = arguments.get(1) {
        return produce(size, ticket);
    }
    let (wait, mut buffer) = (Wait::forever(), vec![0; size]);
    let queue = Queue::new(((4 << 20) / size).clamp(1, 64), &wait)?;
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([size.to_string(), Ticket::new(&queue.clone().into(), None, &wait)?.to_string()]);
    // Standard error is the one that has no buffer.
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    for name in std::io::stdin().lines().map(|line| line.unwrap()) {
        let (start, mut total) = (Instant::now(), 0);
        writeln!(child.stdin.as_mut().unwrap(), "{name}").unwrap();
        for _ in 0..count(size) {
            let tensor = (name == OURS)
                .then(|| queue.get(&wait).unwrap())
                .and_then(|mut message| message.items.remove(0).into_tensor());
            let bytes = match &tensor {
                // SAFETY: it is a packed host tensor of this size, and nobody writes to it.
                Some(tensor) => unsafe { std::slice::from_raw_parts(tensor.data_ptr(), size) },
                None => child.stderr.as_mut().unwrap().read_exact(&mut buffer).map(|()| &buffer[..]).unwrap(),
            };
            total += bytes.iter().step_by(4096).map(|byte| usize::from(*byte)).sum::<usize>();
        }
        assert_eq!(total, count(size) * size.div_ceil(4096));
        println!("[{}, {}]", start.elapsed().as_secs_f64(), count(size));
    }
    assert!(child.wait().unwrap().success());
    Ok(())
}
