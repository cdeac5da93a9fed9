//! The segments that this process has mapped and pinned.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use rustc_hash::FxHashMap;

use super::{Group, Hold, Stall, janitor, parking, sharing};
use crate::cuda::{self, DeviceMapping, Gpu, Pinning, Transport};
use crate::error::During;
use crate::os::{self, Guarded};
use crate::shared::{Id, MAX_SEGMENTS, Space, UNIT};
use crate::{Error, Result, Wait};

enum Mapped {
    /// The pinning comes first, so that it is undone first.
    Host(Option<Pinning>, os::Mapping),
    /// With a second mapping that cannot be written, once a reader of a publication has needed it, and its `open_to`.
    Device(DeviceMapping, Option<(DeviceMapping, u64)>),
}

/// What calls need to know of a mapping, without a lock. It describes a segment while `key` is that
/// segment's, and cannot change while anyone holds a block there.
#[derive(Default)]
struct Entry {
    key: AtomicU32,
    base: AtomicUsize,
    len: AtomicUsize,
    /// The index of the GPU that it is on, plus one.
    gpu: AtomicU32,
    /// One bit for each GPU that has been given access.
    open_to: AtomicU64,
    pinned: AtomicBool,
    /// Whether the driver has refused to pin it.
    unpinnable: AtomicBool,
}

pub(super) struct Mappings {
    entries: Box<[Entry]>,
    /// By key. The lock also covers writes to `entries`.
    owners: Guarded<FxHashMap<u32, (u32, Mapped)>>,
    /// The group's count of retirements when `owners` last had no retired segment.
    retirements: AtomicU32,
}

impl Default for Mappings {
    fn default() -> Self {
        let entries = std::iter::repeat_with(Entry::default).take(MAX_SEGMENTS).collect();
        Self { entries, owners: Guarded::new(FxHashMap::default()), retirements: 0.into() }
    }
}

/// Where a block lies in this process.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub address: usize,
    pub len: usize,
    /// The index of the GPU that it is on, if any.
    pub gpu: Option<u32>,
}

impl Group {
    /// Locates block `id`, which something must keep from being freed, and checks it against its mapping.
    #[inline]
    pub(crate) fn span(&self, id: Id) -> Result<Span, Stall<'static>> {
        const OUTSIDE: Error = Error::Corrupt("a block lies outside its segment");
        let control = self.control();
        // Not `ok_or`, which would make an error and drop it on every call.
        let Some(block) = control.is_id(id).then(|| control.descriptor(id)) else { return Err(OUTSIDE.into()) };
        let index = block.segment.get();
        let found = control.segments.get(index as usize).zip(self.mappings.entries.get(index as usize));
        let Some((segment, entry)) = found else { return Err(OUTSIDE.into()) };
        // Acquire: pairs with the store in `map`.
        if entry.key.load(Acquire) != segment.key.get() {
            return Err(Stall::Unmapped(index));
        }
        let (offset, len) = (block.offset.get() as usize * UNIT, block.bytes());
        if offset + len > entry.len.load(Relaxed) {
            return Err(OUTSIDE.into());
        }
        Ok(Span { address: entry.base.load(Relaxed) + offset, len, gpu: entry.gpu.load(Relaxed).checked_sub(1) })
    }

    /// Maps a segment that cannot be retired meanwhile. A GPU's memory is mapped with the context of
    /// `user` if that GPU can reach it, and no GPU has access to it yet.
    pub(super) fn map(&self, index: u32, user: Option<&'static Gpu>, wait: &Wait<'_>) -> Result<()> {
        let segment = &self.control().segments[index as usize];
        let (key, len) = (segment.key.get(), segment.bytes());
        let gpu = self.gpu_of(segment.space(), wait)?;
        if let Some((gpu, Transport::Staged(why))) =
            gpu.map(|gpu| gpu.transport().map(|transport| (gpu, transport))).transpose()?
        {
            return Err(sharing::cannot_share(gpu.index, why));
        }
        let handle = self.handle_of(key, wait)?;
        if gpu.is_some() {
            janitor::admit(self)?;
        }
        let entry = &self.mappings.entries[index as usize];
        let install = |owners: &mut FxHashMap<_, _>| {
            if entry.key.load(Relaxed) == key {
                return Ok(());
            }
            let mapped = match gpu {
                Some(gpu) => Mapped::Device(DeviceMapping::new(gpu.or_peer(user), &handle, len)?, None),
                None => Mapped::Host(None, os::Mapping::new(&handle, len).during("map shared memory")?),
            };
            let base = match &mapped {
                Mapped::Device(mapping, _) => mapping.base(),
                Mapped::Host(_, mapping) => mapping.base(),
            };
            entry.base.store(base, Relaxed);
            entry.len.store(len, Relaxed);
            entry.gpu.store(gpu.map_or(0, |gpu| gpu.index + 1), Relaxed);
            entry.open_to.store(0, Relaxed);
            entry.pinned.store(false, Relaxed);
            entry.unpinnable.store(false, Relaxed);
            entry.key.store(key, Release);
            owners.insert(key, (index, mapped));
            Ok(())
        };
        wait.detached(|| self.mappings.owners.with(install))
    }

    /// The handle of a segment that cannot be retired meanwhile.
    pub(super) fn handle_of(&self, key: u32, wait: &Wait<'_>) -> Result<os::Handle> {
        self.member.fetch(key, wait)?.ok_or(Error::Corrupt("the keeper lacks a segment that is in use"))
    }

    /// The GPU whose memory `space` is, if it is a GPU's.
    pub(super) fn gpu_of(&self, space: Space, wait: &Wait<'_>) -> Result<Option<&'static Gpu>> {
        space.is_gpu().then(|| wait.detached(|| Gpu::by_uuid(self.control().heap(space).uuid()))).transpose()
    }

    /// Unmaps retired segments. A GPU's memory, and pinned pages, go back only when every member has.
    #[inline]
    pub(super) fn unmap_retired(&self, wait: &Wait<'_>) {
        if self.control().retirements.get() != self.mappings.retirements.load(Relaxed) {
            let unmap = || {
                for mapped in self.mappings.owners.with(|owners| self.take_retired(owners)) {
                    if let Mapped::Host(Some(_), _) = mapped {
                        parking::free_when_idle(Box::new(mapped));
                    }
                }
            };
            wait.detached(|| cuda::unless_capturing(unmap));
        }
    }

    fn take_retired(&self, owners: &mut FxHashMap<u32, (u32, Mapped)>) -> Vec<Mapped> {
        // Under the lock, because a retirement that is not committed may be undone.
        let Ok(tx) = self.try_begin() else { return Vec::new() };
        self.mappings.retirements.store(tx.retirements.get(), Relaxed);
        let retired = owners.extract_if(|key, (index, _)| tx.segments[*index as usize].key.get() != *key);
        let forget = |(key, (index, mapped)): (u32, (u32, Mapped))| {
            let entry = &self.mappings.entries[index as usize];
            if entry.key.load(Relaxed) == key {
                entry.len.store(0, Relaxed);
                entry.key.store(0, Relaxed);
            }
            mapped
        };
        retired.map(forget).collect()
    }

    pub(super) fn has_gpu_mappings(&self) -> bool {
        self.mappings.owners.with(|owners| owners.values().any(|(_, mapped)| !matches!(mapped, Mapped::Host(None, _))))
    }

    /// In a forked child, where nothing is pinned and GPU memory is out of reach.
    pub(super) fn forget_gpu_mappings(&self) {
        self.mappings.owners.with(|owners| {
            for (index, _) in owners.values() {
                let entry = &self.mappings.entries[*index as usize];
                entry.pinned.store(false, Relaxed);
                if entry.gpu.load(Relaxed) != 0 {
                    entry.key.store(0, Relaxed);
                }
            }
        });
    }
}

impl Hold {
    fn entry(&self) -> &Entry {
        &self.group.mappings.entries[self.segment() as usize]
    }

    /// Maps the block's segment, without a context on the GPU that it is on if `user` can reach that.
    pub fn map_for(&self, user: Option<&'static Gpu>, wait: &Wait<'_>) -> Result<Span> {
        match self.group.span(self.id) {
            Ok(span) => return Ok(span),
            Err(Stall::Unmapped(segment)) => self.group.map(segment, user, wait)?,
            Err(_) => {}
        }
        self.span(wait)
    }

    /// Lets `gpu`, which must be able to reach it, use this mapped GPU block. So can every peer that
    /// has a context, as it could any other memory of that GPU once their libraries have made them peers.
    pub fn open_to(&self, gpu: &'static Gpu) -> Result<()> {
        let entry = self.entry();
        let owner = Gpu::by_index(entry.gpu.load(Relaxed).wrapping_sub(1))?;
        let is_closed = |gpu: &&Gpu| entry.open_to.load(Acquire) >> (gpu.index % 64) & 1 == 0;
        let open = |gpu: &Gpu| {
            gpu.allow(entry.base.load(Relaxed), entry.len.load(Relaxed), true)?;
            entry.open_to.fetch_or(1 << (gpu.index % 64), Release);
            Ok(())
        };
        Some(gpu).filter(is_closed).map_or(Ok(()), open)?;
        // A GPU has room for only so many peers, and a refusal leaves the rest as they were.
        Gpu::active_among(is_closed).filter(|peer| peer.can_reach(owner)).for_each(|peer| drop(open(peer)));
        Ok(())
    }

    /// A further mapping of this host block, whose writes stay in this process, and the block's address in it.
    pub fn map_privately(&self, wait: &Wait<'_>) -> Result<(os::Mapping, usize)> {
        let (control, span) = (self.group.control(), self.span(wait)?);
        let handle = self.attachment(wait)?;
        let offset = control.descriptor(self.id).offset.get() as usize * UNIT;
        let lead = offset % os::page_size();
        let mapping =
            os::Mapping::copy_on_write(&handle, offset - lead..offset + span.len).during("map shared memory")?;
        let address = mapping.base() + lead;
        Ok((mapping, address))
    }

    /// The address of this mapped block of `gpu` in a further mapping, through which that GPU and its peers can only read.
    pub fn map_read_only(&self, gpu: &'static Gpu, wait: &Wait<'_>) -> Result<usize> {
        let (control, owners) = (self.group.control(), &self.group.mappings.owners);
        let (segment, offset) = (control.segment_of(self.id), control.descriptor(self.id).offset.get() as usize * UNIT);
        let base = |handle: Option<&os::Handle>| {
            owners.with(|owners| {
                let Some((_, Mapped::Device(_, read_only))) = owners.get_mut(&segment.key.get()) else {
                    return Ok(None);
                };
                if let (None, Some(handle)) = (&read_only, handle) {
                    let mapping = DeviceMapping::new(gpu, handle, segment.bytes())?;
                    gpu.allow(mapping.base(), segment.bytes(), false)?;
                    *read_only = Some((mapping, 1 << (gpu.index % 64)));
                }
                let Some((mapping, open_to)) = read_only else { return Ok(None) };
                let seen = *open_to;
                for peer in
                    Gpu::active_among(|peer| seen >> (peer.index % 64) & 1 == 0).filter(|peer| peer.can_reach(gpu))
                {
                    *open_to |=
                        u64::from(peer.allow(mapping.base(), segment.bytes(), false).is_ok()) << (peer.index % 64);
                }
                Result::Ok(Some(mapping.base()))
            })
        };
        let base = match base(None)? {
            Some(base) => Some(base),
            None => self.attachment(wait).and_then(|handle| wait.detached(|| base(Some(&handle))))?,
        };
        base.map(|base| base + offset).ok_or(Error::Corrupt("a block is not on the GPU that it is said to be on"))
    }

    /// Whether this process has pinned the block's segment.
    pub fn is_pinned(&self) -> bool {
        self.entry().pinned.load(Acquire)
    }

    /// As [`Self::pin`], where that is only for speed: it does nothing past our budget, or once the driver has refused.
    pub fn pin_if_possible(&self, gpu: &'static Gpu, wait: &Wait<'_>) -> Result<()> {
        let entry = self.entry();
        if entry.unpinnable.load(Relaxed) || !Pinning::can_afford(entry.len.load(Relaxed)) {
            return Ok(());
        }
        match self.pin(gpu, wait) {
            Err(Error::Cuda { .. }) => entry.unpinnable.store(true, Relaxed),
            pinned => pinned?,
        }
        Ok(())
    }

    /// Pins the whole segment of this mapped host block, once, with the context of `gpu`.
    pub fn pin(&self, gpu: &'static Gpu, wait: &Wait<'_>) -> Result<()> {
        if self.is_pinned() {
            return Ok(());
        }
        janitor::admit(&self.group)?;
        let segment = self.group.control().segment_of(self.id);
        let tx = self.group.member.begin(wait)?;
        tx.pin_segment(self.id);
        tx.commit();
        let pin = |owners: &mut FxHashMap<u32, (u32, Mapped)>| {
            if let Some((_, Mapped::Host(pinning @ None, mapping))) = owners.get_mut(&segment.key.get()) {
                *pinning = Some(Pinning::new(gpu, mapping)?);
                self.entry().pinned.store(true, Release);
            }
            Ok(())
        };
        wait.detached(|| self.group.mappings.owners.with(pin))
    }
}
