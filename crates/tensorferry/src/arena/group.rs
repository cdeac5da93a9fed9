//! The groups that this process belongs to.

use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::mapping::Mappings;
use super::{flight, fork, hold, janitor, loans, parking};
use crate::group::Member;
use crate::os::{self, Guarded};
use crate::shared::{Control, Lock, Tx};
use crate::{Error, Result, Wait};

const BUDGET_VARIABLE: &str = "TENSORFERRY_MAX_BYTES";

/// Processes that share an arena. This one is a member while it has a clone, a queue or a tensor of the group.
#[derive(Clone)]
pub struct Group(Arc<Membership>);

#[doc(hidden)]
pub struct Membership {
    pub(crate) member: Member,
    pub(super) mappings: Mappings,
}

struct Registry {
    groups: Vec<Weak<Membership>>,
    /// Where new queues and tensors go: the first group founded or joined, for as long as it has a keeper.
    home: Option<Group>,
}

static REGISTRY: Guarded<Registry> = Guarded::new(Registry { groups: Vec::new(), home: None });

/// Why an attempt could not finish.
pub(crate) enum Stall<'a> {
    Busy(&'a Lock),
    /// A segment that cannot be retired meanwhile is not mapped yet.
    Unmapped(u32),
    Failed(Error),
}

impl From<Error> for Stall<'_> {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Group {
    /// The group of this process, founded now if it has none.
    ///
    /// A new group's budget is `TENSORFERRY_MAX_BYTES`, or else half of the memory that this process may use.
    pub fn home(wait: &Wait<'_>) -> Result<Self> {
        if let Some(home) = REGISTRY.with(|registry| registry.living_home()) {
            return Ok(home);
        }
        let budget = match std::env::var_os(BUDGET_VARIABLE) {
            None => os::memory_limit() / 2,
            Some(text) => {
                text.to_str().and_then(|text| text.trim().parse().ok()).filter(|bytes| *bytes > 0).ok_or_else(|| {
                    Error::Invalid(format!("{BUDGET_VARIABLE} must be a positive whole number of bytes, not {text:?}"))
                })?
            }
        };
        let founded = Self::enter(|| Member::found(budget, wait), Registry::living_home)?.or_home();
        Ok(REGISTRY.with(|registry| registry.living_home()).unwrap_or(founded))
    }

    /// Founds a further group, in which at most `budget` bytes of host memory may be in use.
    pub fn found(budget: u64, wait: &Wait<'_>) -> Result<Self> {
        Self::enter(|| Member::found(budget, wait), |_| None).map(Self::or_home)
    }

    pub(crate) fn join(name: u128, wait: &Wait<'_>) -> Result<Self> {
        Self::visit(name, wait).map(Self::or_home)
    }

    /// Makes it the home group, if there is none.
    fn or_home(self) -> Self {
        REGISTRY.with(|registry| registry.home = registry.living_home().or_else(|| Some(self.clone())));
        self
    }

    /// Joins a group in which this process is to make nothing of its own.
    pub(crate) fn visit(name: u128, wait: &Wait<'_>) -> Result<Self> {
        let joined = |registry: &Registry| {
            registry.all().find(|group| group.control().name() == name && group.member.seat().is_ok())
        };
        match REGISTRY.with(|registry| joined(registry)) {
            Some(group) => Ok(group),
            None => Self::enter(|| Member::join(name, wait), joined),
        }
    }

    /// Registers a new membership, unless another thread has made one that will `serve` meanwhile.
    fn enter(member: impl FnOnce() -> Result<Member>, serve: impl FnOnce(&Registry) -> Option<Self>) -> Result<Self> {
        os::on_fork(fork::prepare);
        if os::COMMITS_UP_FRONT {
            janitor::start()?;
        }
        let group = Self(Arc::new(Membership { member: member()?, mappings: Mappings::default() }));
        Ok(REGISTRY.with(|registry| {
            serve(registry).unwrap_or_else(|| {
                registry.groups.retain(|group| group.strong_count() > 0);
                registry.groups.push(Arc::downgrade(&group.0));
                group
            })
        }))
    }

    pub(super) fn all() -> Vec<Self> {
        REGISTRY.with(|registry| registry.all().collect())
    }

    pub(super) fn is_only_clone(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub(super) fn key(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    pub(crate) fn control(&self) -> &Control {
        &self.member.control
    }

    pub(crate) fn try_begin(&self) -> Result<Tx<'_>, Stall<'_>> {
        self.control().begin(self.member.seat()?).ok_or_else(|| Stall::Busy(&self.control().lock))
    }

    /// Repeats `attempt`, which must leave nothing changed or locked when it stalls, until it finishes.
    #[inline]
    pub(crate) fn retry<'a, T>(&self, wait: &Wait<'_>, mut attempt: impl FnMut() -> Result<T, Stall<'a>>) -> Result<T> {
        let mut since = None;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Stall::Busy(lock)) => self.member.wait_for(lock, *since.get_or_insert_with(Instant::now), wait)?,
                Err(Stall::Unmapped(segment)) => self.map(segment, None, wait)?,
                Err(Stall::Failed(error)) => return Err(error),
            }
        }
    }

    /// Lets go of whatever has become free. Every public call does this, and a blocked one between sleeps.
    #[inline]
    pub(crate) fn do_chores(&self, wait: &Wait<'_>) {
        flight::land();
        parking::drain(wait);
        loans::review(false);
        hold::release_overdue();
        self.unmap_retired(wait);
    }
}

impl Registry {
    fn all(&self) -> impl Iterator<Item = Group> {
        self.groups.iter().filter_map(Weak::upgrade).map(Group)
    }

    fn living_home(&self) -> Option<Group> {
        self.home.clone().filter(|home| home.member.had_keeper())
    }
}

impl Deref for Group {
    type Target = Membership;

    fn deref(&self) -> &Membership {
        &self.0
    }
}

impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
