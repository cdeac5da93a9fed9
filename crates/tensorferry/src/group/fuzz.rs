//! Feeds arbitrary packets to a real keeper, and to a member's decoder of replies.

use std::sync::LazyLock;

use super::Member;
use super::protocol::{self, Reply};
use crate::Wait;
use crate::os::{self, Link};

/// Sends `bytes` as packets, and checks that the keeper still answers. Each packet follows a byte
/// that has its length, and whether it carries a handle.
pub fn talk_to_keeper(mut bytes: &[u8]) {
    static MEMBER: LazyLock<Member> = LazyLock::new(|| Member::found(1 << 30, &Wait::forever()).expect("a group"));
    let link = Link::connect(&protocol::address(MEMBER.control.name())).expect("the keeper listens");
    while let Some(&lead) = bytes.split_off_first() {
        let packet = bytes.split_off(..usize::from(lead & 31).min(bytes.len())).expect("within bounds");
        let handle = (lead >= 128).then(|| os::create_memory(4096).expect("memory"));
        let _ = (Reply::decode(packet), link.send(packet, handle.as_ref()));
    }
    drop(link);
    MEMBER.settle(false, &Wait::forever()).expect("an answer");
    assert!(MEMBER.has_keeper());
}
