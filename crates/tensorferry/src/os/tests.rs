//! One suite that every system must pass.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::*;

const LONG: Duration = Duration::from_secs(60);

fn word(mapping: &Mapping, offset: usize) -> &AtomicU32 {
    assert!(offset + 4 <= mapping.len());
    // SAFETY: the word is mapped.
    unsafe { AtomicU32::from_ptr((mapping.base() + offset) as *mut u32) }
}

fn next(link: &Link) -> Option<(Vec<u8>, Option<Handle>)> {
    let mut packet = [0; 32];
    loop {
        assert_eq!(wait_for_any(&[link.source()], LONG), [true]);
        match link.receive(&mut packet) {
            Received::Packet { len, handle } => return Some((packet[..len].to_vec(), handle)),
            Received::Closed => return None,
            Received::Nothing => {}
        }
    }
}

#[test]
fn a_packet_brings_memory_whose_private_views_keep_their_writes() {
    let ((near, far), handle) = (Link::pair().unwrap(), create_memory(1 << 20).unwrap());
    let ours = Mapping::new(&handle, 1 << 20).unwrap();
    word(&ours, 1 << 19).store(7, SeqCst);
    near.send(b"memory", Some(&handle)).unwrap();
    drop(handle);
    let (packet, handle) = next(&far).unwrap();
    let private = Mapping::copy_on_write(handle.as_ref().unwrap(), 1 << 19..1 << 20).unwrap();
    assert_eq!((&packet[..], word(&private, 0).swap(8, SeqCst)), (&b"memory"[..], 7));
    assert_eq!(word(&ours, 1 << 19).load(SeqCst), 7);
    assert!(Mapping::new(&handle.unwrap(), 2 << 20).is_err());
}

#[test]
fn a_caller_that_left_before_it_was_accepted_is_still_heard() {
    let name = format!("tensorferry.{:x}", random().unwrap());
    let listener = Listener::bind(&name).unwrap();
    assert_eq!(Listener::bind(&name).err().map(|error| error.kind()), Some(ErrorKind::AddrInUse));
    assert_eq!(listener.accept().err().map(|error| error.kind()), Some(ErrorKind::WouldBlock));
    let caller = Link::connect(&name).unwrap();
    caller.send(b"one", None).and_then(|()| caller.send(b"two", Some(&exit_watch().unwrap()))).unwrap();
    drop(caller);
    assert_eq!(wait_for_any(&[listener.source()], LONG), [true]);
    let link = listener.accept().unwrap();
    assert_eq!(next(&link).unwrap().0, b"one");
    assert_eq!(wait_for_any(&[next(&link).unwrap().1.unwrap().source()], Duration::ZERO), [false]);
    assert!(next(&link).is_none());
    drop((listener, link));
    assert_eq!(Link::connect(&name).err().map(|error| error.kind()), Some(ErrorKind::ConnectionRefused));
}

#[test]
fn one_wait_covers_hundreds_of_links_and_takes_no_packet() {
    let (mut near, far): (Vec<_>, Vec<_>) = (0..200).map(|_| Link::pair().unwrap()).unzip();
    let ready = |limit| {
        let ready = wait_for_any(&far.iter().map(Link::source).collect::<Vec<_>>(), limit);
        (0..far.len()).filter(|index| ready[*index]).collect::<Vec<_>>()
    };
    assert_eq!(ready(Duration::from_millis(10)), [0; 0]);
    std::thread::scope(|scope| {
        scope.spawn(|| (std::thread::sleep(Duration::from_millis(200)), near[150].send(b"late", None).unwrap()));
        assert_eq!(ready(LONG), [150]);
    });
    assert_eq!(next(&far[150]).unwrap().0, b"late");
    near.pop();
    assert_eq!(ready(LONG), [199]);
}

#[test]
fn sleepers_wake_through_another_mapping_every_time() {
    let handle = create_memory(1 << 16).unwrap();
    let [one, other] = [(); 2].map(|()| Mapping::new(&handle, 1 << 16).unwrap());
    let (start, rounds) = (Instant::now(), 300);
    let play = |mapping: &Mapping, side: u32| {
        let ball = word(mapping, 8);
        while let turn @ ..300 = ball.load(SeqCst) {
            if turn % 2 == side {
                ball.store(turn + 1, SeqCst);
                wake_all(ball);
            } else {
                sleep_on(ball, turn, Duration::from_millis(50));
            }
        }
    };
    std::thread::scope(|scope| drop((scope.spawn(|| play(&one, 0)), scope.spawn(|| play(&other, 1)))));
    assert_eq!(word(&one, 8).load(SeqCst), rounds);
    // A sleep with no limit to speak of ends only by a wake-up.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while word(&one, 8).load(SeqCst) == rounds {
                sleep_on(word(&one, 8), rounds, LONG * 2);
            }
        });
        std::thread::sleep(Duration::from_millis(100));
        word(&other, 8).store(0, SeqCst);
        wake_all(word(&other, 8));
    });
    assert!(start.elapsed() < LONG * 2);
}
