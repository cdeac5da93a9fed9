//! Feeds arbitrary bytes to the message decoder.

use super::incoming;
use crate::arena::{Group, Stub};
use crate::shared::Space;
use crate::{Wait, channel::log::Log};

/// Opens `bytes` as an envelope that came with real blocks, and reads every tensor that results.
///
/// The first byte picks the blocks. Sixteen bytes of 0xAA stand for the group's name, so that tickets reach it.
pub fn open_envelope(bytes: &[u8]) -> bool {
    let (wait, Some((&choice, bytes))) = (Wait::forever(), bytes.split_first()) else { return false };
    let group = Group::home(&wait).expect("a group");
    let block = |kind: u8| match kind {
        0 => Log::create(&group, 1, &wait).map(|log| log.hold),
        1 => group.allocate(Space::QUEUE, 4096, &wait).map(|block| block.into_parts().0),
        _ => group.allocate(Space::HOST, 1024, &wait).map(|block| block.into_parts().0),
    };
    let blocks: Vec<_> = (0..choice & 3).map(|index| block(choice >> (2 + 2 * index) & 3).expect("a block")).collect();
    let stub = blocks.first().map(|hold| Stub::issue(hold, None, &wait).expect("a ticket"));
    let mut envelope = bytes.to_vec();
    if let Some(at) = envelope.windows(16).position(|window| window == [0xAA; 16]) {
        envelope[at..at + 16].copy_from_slice(&group.control().name().to_ne_bytes());
    }
    let opened = incoming::open(envelope, blocks, &mut Default::default(), &wait).map(|message| {
        std::hint::black_box(message.body.to_vec());
        // Strides of zero make any shape fit a block.
        let tensors = message
            .items
            .into_iter()
            .filter_map(|item| item.into_tensor())
            .filter(|tensor| tensor.layout().nbytes() < 1 << 16);
        tensors.for_each(|tensor| drop(tensor.to_bytes().expect("a host tensor")));
    });
    drop(stub.map(|stub| stub.redeem(&wait)));
    opened.is_ok()
}
