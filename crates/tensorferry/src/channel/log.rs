//! A queue's storage: a log of records in a chain of chunks.
//!
//! A producer writes a record past the tail and then moves the tail; a consumer copies one out
//! and then moves the head. Until that one store, nothing has happened, so a kill needs no undoing.
//! A record that brings blocks also changes their holders, in a transaction that the same store commits.
//!
//! A record is its length (u32), its number of blocks (u32) and its bytes. The last in a chunk is
//! a jump, which names the next chunk. Everything here is an attempt: it never sleeps.

use std::sync::atomic::AtomicBool;

use super::incoming::Preparations;
use crate::arena::{Group, Hold, Ledger, Span, Stall, table_full};
use crate::shared::{End, Fence, FenceState, Guard, Id, Kind, Lane, MAX_CLAIMS, Position, QueueHeader, Space, Tx};
use crate::tensor::{claim_lines, copy_between_cores};
use crate::testing::kill_point;
use crate::{Error, Receipt, Result, Wait};

/// The largest envelope that travels in the log. Copying it under a lock takes about a microsecond.
pub(super) const MAX_RECORD: usize = 32 << 10;
/// Chunks double up to this size, so an idle queue is small and a busy one seldom allocates.
const MAX_CHUNK: usize = 256 << 10;
const FIRST_CHUNK: usize = 4 << 10;
const RECORD_HEADER: usize = 8;
/// In place of a length.
const JUMP: u32 = u32::MAX;
const BAD_RECORD: Error = Error::Corrupt("a queue's record lies outside its chunk");

pub(super) struct Record<'a> {
    pub parts: [&'a [u8]; 3],
    pub claims: &'a [Id],
}

pub(super) enum Pushed {
    Done,
    Full,
    /// The tail's chunk has no room: try again with a new one of this size.
    NeedsChunk(usize),
}

/// What [`Log::pop_inline`] found.
pub(super) enum Found<T> {
    Taken(T),
    Nothing,
    /// The next message has blocks, and so needs [`Log::pop`].
    Blocks,
}

/// The next record. It stays as it is while the head's lock is held.
struct Next<'a> {
    bytes: &'a [u8],
    claims: usize,
    head: Position,
    end: Position,
}

pub(super) enum Popped<'a> {
    Taken {
        record: Vec<u8>,
        blocks: Vec<Hold>,
    },
    /// Taken, but its GPU copies will never finish.
    Lost(#[allow(dead_code, reason = "released when dropped")] Vec<Hold>),
    Empty,
    /// The next message has a block that needs [`Preparations`].
    Unprepared(Hold, Receipt),
    /// The next message has a shipment, behind this fence, that needs room on a GPU.
    Unlanded(Hold, Receipt),
    /// The next message's GPU copies have not finished.
    Pending(&'a Fence, Position),
}

/// What a consumer is about to do with the next message.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    Receive(&'a Preparations),
    /// Hold its blocks, and leave it there.
    Peek(&'a Preparations),
    /// Drop it, whether or not it is ready, provided that it is this one.
    Discard(Receipt),
}

pub(super) struct Log {
    pub hold: Hold,
    header: usize,
    /// Whether the message that this process took last had a tensor on a GPU.
    pub brought_gpu_tensor: AtomicBool,
}

fn record_size(len: usize) -> usize {
    (RECORD_HEADER + len).next_multiple_of(Position::ALIGN)
}

impl Log {
    pub fn create(group: &Group, capacity: u32, wait: &Wait<'_>) -> Result<Self> {
        let (hold, span) = group.allocate(Space::QUEUE, FIRST_CHUNK, wait)?.into_parts();
        // SAFETY: the block is new.
        unsafe { QueueHeader::initialise(span.address, hold.id, capacity) };
        let tx = group.member.begin(wait)?;
        tx.make_queue(hold.id);
        tx.commit();
        Ok(Self { hold, header: span.address, brought_gpu_tensor: false.into() })
    }

    pub fn over(hold: Hold, wait: &Wait<'_>) -> Result<Self> {
        let is_queue = hold.group.control().descriptor(hold.id).is(Kind::Queue) && hold.space() == Space::QUEUE;
        let span = is_queue.then(|| hold.span(wait)).transpose()?.filter(|span| span.len == FIRST_CHUNK);
        let header = span.ok_or(Error::Corrupt("a block is not the queue that it is said to be"))?.address;
        Ok(Self { hold, header, brought_gpu_tensor: false.into() })
    }

    pub fn header(&self) -> &QueueHeader {
        // SAFETY: the block is held and mapped, and a header consists of atomics.
        unsafe { &*(self.header as *const QueueHeader) }
    }

    /// The chunk of `position`, which an end that the caller has locked is at, checked to have room for a jump there.
    #[inline]
    fn chunk(&self, position: Position) -> Result<Span, Stall<'static>> {
        let span = self.hold.group.span(position.chunk())?;
        if span.gpu.is_some() || span.len > MAX_CHUNK || position.offset() + Position::ALIGN > span.len {
            Err(BAD_RECORD.into())
        } else {
            Ok(span)
        }
    }

    /// Appends `record`, moving on to the chunk `spare` if the current one is full.
    #[inline]
    pub fn push(&self, record: &Record<'_>, spare: Option<&Hold>) -> Result<Pushed, Stall<'_>> {
        let (group, header) = (&self.hold.group, self.header());
        let turn = self.lock(End::Tail)?;
        if !header.can_advance(End::Tail) {
            return Ok(Pushed::Full);
        }
        let len = record.parts.iter().map(|part| part.len()).sum();
        let (size, tail) = (record_size(len), header.position(End::Tail));
        let (mut start, mut chunk, mut new_chunk) = (tail, self.chunk(tail)?, None);
        if tail.offset() + size + Position::ALIGN > chunk.len {
            let Some(spare) = spare else {
                return Ok(Pushed::NeedsChunk((chunk.len.max(size + Position::ALIGN) * 2).min(MAX_CHUNK)));
            };
            // SAFETY: `chunk` has checked that a jump fits, and consumers read nothing past the tail.
            unsafe { ((chunk.address + tail.offset()) as *mut [u32; 2]).write([JUMP, spare.id]) };
            (start, new_chunk) = (Position::new(spare.id, 0, tail.count()), Some(spare.id));
            chunk = self.chunk(start)?;
        }
        // SAFETY: the record fits in the chunk, past the tail.
        unsafe {
            let at = (chunk.address + start.offset()) as *mut u8;
            at.cast::<[u32; 2]>().write([len as u32, record.claims.len() as u32]);
            record.parts.iter().filter(|part| !part.is_empty()).fold(at.add(RECORD_HEADER), |at, part| {
                copy_between_cores(at, part);
                kill_point("wrote part of a record");
                at.add(part.len())
            });
        }
        let end = Position::new(start.chunk(), start.offset() + size, tail.count() + 1);
        if record.claims.is_empty() && new_chunk.is_none() {
            header.advance(End::Tail, end);
            drop(turn);
            // The next record is likely to be as long, and its lines were last with a consumer.
            claim_lines(chunk.address + end.offset(), size.min(chunk.len - end.offset()));
        } else {
            let tx = group.try_begin()?;
            let mut claims = new_chunk
                .iter()
                .map(|chunk| (Lane::Chunks, chunk))
                .chain(record.claims.iter().map(|block| (Lane::Cargo, block)));
            claims.try_for_each(|(lane, block)| tx.push_claim(self.hold.id, lane, *block)).map_err(table_full)?;
            tx.commit_by_move(self.hold.id, header, End::Tail, end);
        }
        Ok(Pushed::Done)
    }

    #[inline]
    fn lock(&self, end: End) -> Result<Guard<'_>, Stall<'_>> {
        let lock = self.header().lock(end);
        lock.try_lock(self.hold.group.member.seat()?).ok_or_else(|| Stall::Busy(lock))
    }

    /// The record at the head, whose lock is held for `_turn`.
    #[inline(always)]
    fn next<'a>(&self, _turn: &'a Guard<'_>) -> Result<Option<Next<'a>>, Stall<'_>> {
        let (header, mut head) = (self.header(), self.header().position(End::Head));
        if !header.can_advance(End::Head) {
            return Ok(None);
        }
        let read = |head: Position| {
            let chunk = self.chunk(head)?;
            // SAFETY: `chunk` has checked that a record's header fits, and producers write nothing before the tail.
            Ok::<_, Stall<'_>>((chunk, unsafe { ((chunk.address + head.offset()) as *const [u32; 2]).read() }))
        };
        let (mut chunk, [mut len, mut claims]) = read(head)?;
        if len == JUMP {
            head = self.leave_chunk(head, claims)?;
            (chunk, [len, claims]) = read(head)?;
        }
        let (len, claims) = (len as usize, claims as usize);
        if head.offset() + record_size(len) + Position::ALIGN > chunk.len || claims > MAX_CLAIMS {
            return Err(BAD_RECORD.into());
        }
        let end = Position::new(head.chunk(), head.offset() + record_size(len), head.count() + 1);
        // SAFETY: the record is checked to lie in the chunk.
        let bytes =
            unsafe { std::slice::from_raw_parts((chunk.address + head.offset() + RECORD_HEADER) as *const u8, len) };
        Ok(Some(Next { bytes, claims, head, end }))
    }

    /// Takes the next message if it has no blocks, as most do not. `read` sees it where it lies.
    #[inline]
    pub fn pop_inline<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<Found<T>, Stall<'_>> {
        let turn = self.lock(End::Head)?;
        Ok(match self.next(&turn)? {
            None => Found::Nothing,
            Some(Next { claims: 1.., .. }) => Found::Blocks,
            Some(Next { bytes, end, .. }) => {
                let value = read(bytes);
                self.header().advance(End::Head, end);
                Found::Taken(value)
            }
        })
    }

    /// Takes the next message, if this process can use it at once.
    pub fn pop(&self, purpose: Purpose<'_>) -> Result<Popped<'_>, Stall<'_>> {
        // The ledger comes first in the order of locks.
        Ledger::with(|ledger| self.pop_with(ledger, purpose))
    }

    fn pop_with(&self, ledger: &mut Ledger, purpose: Purpose<'_>) -> Result<Popped<'_>, Stall<'_>> {
        let (group, header, turn) = (&self.hold.group, self.header(), self.lock(End::Head)?);
        let is_meant =
            |next: &Next<'_>| !matches!(purpose, Purpose::Discard(receipt) if receipt.0 != next.head.count());
        let Some(Next { bytes, claims, head, end }) = self.next(&turn)?.filter(is_meant) else {
            return Ok(Popped::Empty);
        };
        let (seat, record, mut ids, mut lost) =
            (group.member.seat()?, bytes.to_vec(), Vec::with_capacity(claims), false);
        if claims == 0 && matches!(purpose, Purpose::Peek(_)) {
            return Ok(Popped::Taken { record, blocks: Vec::new() });
        }
        let tx = group.try_begin()?;
        ids.extend(tx.claims(self.hold.id, Lane::Cargo).take(claims));
        if ids.len() != claims {
            return Err(BAD_RECORD.into());
        }
        for &id in &ids {
            let (Purpose::Receive(prepared) | Purpose::Peek(prepared)) = purpose else { break };
            let unready: fn(Hold, Receipt) -> Popped<'static> = match self.fence(&tx, id, prepared) {
                Ok(None) => continue,
                Ok(Some(fence)) => match fence.state() {
                    FenceState::Pending => return Ok(Popped::Pending(fence, head)),
                    FenceState::Passed if fence.is_staged() && !prepared.has_landing(id) => Popped::Unlanded,
                    state => {
                        lost |= state == FenceState::Lost;
                        continue;
                    }
                },
                Err(Stall::Unmapped(_)) => Popped::Unprepared,
                Err(stall) => return Err(stall),
            };
            // Held, so that it cannot be freed, nor its segment retired, while it is being prepared.
            tx.hold(seat, id);
            tx.commit();
            return Ok(unready(ledger.adopt(group, id), Receipt(head.count())));
        }
        if let Purpose::Peek(_) = purpose {
            ids.iter().for_each(|id| tx.hold(seat, *id));
            tx.commit();
        } else {
            ids.iter().for_each(|_| tx.take_claim(self.hold.id, seat));
            tx.commit_by_move(self.hold.id, header, End::Head, end);
        }
        let blocks = ids.into_iter().map(|id| ledger.adopt(group, id)).collect();
        Ok(if lost { Popped::Lost(blocks) } else { Popped::Taken { record, blocks } })
    }

    /// Checks that block `id` has been prepared, and returns it if it is a fence.
    fn fence(&self, tx: &Tx<'_>, id: Id, prepared: &Preparations) -> Result<Option<&Fence>, Stall<'static>> {
        let space = tx.segment_of(id).space();
        if space == Space::HANDLE {
            return if prepared.has_handle(id) {
                Ok(None)
            } else {
                Err(Stall::Unmapped(tx.descriptor(id).segment.get()))
            };
        }
        let span = self.hold.group.span(id)?;
        // SAFETY: fence segments stay mapped for as long as the group, and a fence consists of atomics.
        Ok((space == Space::FENCE && span.gpu.is_none()).then(|| unsafe { &*(span.address as *const Fence) }))
    }

    /// Follows the jump at `head`, and lets go of the chunk that it was in.
    fn leave_chunk(&self, head: Position, next: Id) -> Result<Position, Stall<'_>> {
        let tx = self.hold.group.try_begin()?;
        // The first chunk is the queue's own block.
        if head.chunk() != self.hold.id {
            tx.drop_chunk(self.hold.id);
        }
        if tx.claims(self.hold.id, Lane::Chunks).next() != Some(next) {
            return Err(BAD_RECORD.into());
        }
        let start = Position::new(next, 0, head.count());
        tx.commit_by_move(self.hold.id, self.header(), End::Head, start);
        Ok(start)
    }
}
