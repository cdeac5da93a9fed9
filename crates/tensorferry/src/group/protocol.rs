//! The packets between a member and the keeper.
//!
//! Each is four little-endian words: a magic number, the sender's version, a code and an argument.
//! The first two keep their place in every version, so that a mismatch can be named.

use crate::shared::VERSION;

const MAGIC: u32 = u32::from_le_bytes(*b"tfry");
pub(super) const PACKET: usize = 16;

/// The socket name of the group called `name`.
pub(super) fn address(name: u128) -> String {
    format!("tensorferry-{name:032x}")
}

/// The name of the group whose socket is `door`, if it is a group's.
pub(super) fn name_at(door: &str) -> Option<u128> {
    u128::from_str_radix(door.rsplit_once('-')?.1, 16).ok().filter(|name| address(*name) == door)
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Request {
    /// The first packet that a keeper gets. It carries the control region.
    Found,
    /// Asks for the control region.
    Join,
    /// Makes this connection the lifeline of the seat with this token. It has no reply.
    Enrol(u32),
    /// Carries a handle that tells whether the member can still read its mappings. It has no reply.
    WatchPresence,
    /// Carries a handle that tells when the member is wholly gone. It has no reply.
    WatchExit,
    /// Carries a segment's handle, to be kept under this key for as long as this connection is
    /// open or the segment is in the table.
    Deposit(u32),
    /// Asks for the handle with this key.
    Fetch(u32),
    /// Asks for a reply once deaths and retirements so far have been dealt with.
    Settle,
    /// As `Settle`, after giving back all free memory, idle or not.
    Trim,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Reply {
    Done,
    /// There is no such segment any more.
    Gone,
    /// The keeper has run out of descriptors.
    Full,
    /// The request was of another version, or malformed.
    Refused,
}

#[derive(PartialEq, Eq, Debug)]
pub(super) enum Unreadable {
    Malformed,
    Version(u32),
}

fn pack(code: u32, argument: u32) -> [u8; PACKET] {
    bytemuck::cast([MAGIC, VERSION, code, argument].map(u32::to_le))
}

fn unpack(packet: &[u8]) -> Result<(u32, u32), Unreadable> {
    let mut words = packet.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
    match [(); 4].map(|()| words.next()) {
        [Some(MAGIC), Some(VERSION), Some(code), Some(argument)] if packet.len() == PACKET => Ok((code, argument)),
        [Some(MAGIC), Some(version), ..] if version != VERSION => Err(Unreadable::Version(version)),
        _ => Err(Unreadable::Malformed),
    }
}

impl Request {
    pub fn encode(self) -> [u8; PACKET] {
        match self {
            Self::Found => pack(0, 0),
            Self::Join => pack(1, 0),
            Self::Enrol(token) => pack(2, token),
            Self::WatchExit => pack(3, 0),
            Self::Deposit(key) => pack(4, key),
            Self::Fetch(key) => pack(5, key),
            Self::Settle => pack(6, 0),
            Self::Trim => pack(7, 0),
            Self::WatchPresence => pack(8, 0),
        }
    }

    pub fn decode(packet: &[u8]) -> Result<Self, Unreadable> {
        Ok(match unpack(packet)? {
            (0, 0) => Self::Found,
            (1, 0) => Self::Join,
            (2, token @ 1..) => Self::Enrol(token),
            (3, 0) => Self::WatchExit,
            (4, key @ 1..) => Self::Deposit(key),
            (5, key) => Self::Fetch(key),
            (6, 0) => Self::Settle,
            (7, 0) => Self::Trim,
            (8, 0) => Self::WatchPresence,
            _ => return Err(Unreadable::Malformed),
        })
    }
}

impl Reply {
    pub fn encode(self) -> [u8; PACKET] {
        pack(self as u32, 0)
    }

    pub fn decode(packet: &[u8]) -> Result<Self, Unreadable> {
        let (code, _) = unpack(packet)?;
        [Self::Done, Self::Gone, Self::Full, Self::Refused]
            .into_iter()
            .find(|reply| *reply as u32 == code)
            .ok_or(Unreadable::Malformed)
    }
}
