//! The one thread of a process that uses a GPU, or whose mappings keep retired segments committed.
//! It does the chores that break no graph capture, so that memory goes back, and a fault is
//! reported, even if the process never calls us again.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Group, flight, loans, parking, private};
use crate::error::During;
use crate::os::{self, Guarded};
use crate::{Result, Wait};

pub(super) const PERIOD: Duration = Duration::from_millis(50);

/// The groups whose memory this process's GPUs use. They are not left while that lasts: undoing
/// their mappings in a destructor could wait for the GPU.
static GROUPS: Guarded<Vec<Group>> = Guarded::new(Vec::new());
/// Held during a round, so that none calls the driver while an exit shuts it down.
static RETIRED: Guarded<bool> = Guarded::new(false);
static STARTED: Guarded<bool> = Guarded::new(false);

pub(super) fn start() -> Result<()> {
    STARTED.with(|started| {
        if !*started {
            std::thread::Builder::new().name("tensorferry".into()).spawn(work).during("start a thread")?;
            os::at_exit(retire);
            *started = true;
        }
        Ok(())
    })
}

/// Prepares for this process's GPUs to use the memory of `group`.
pub(super) fn admit(group: &Group) -> Result<()> {
    GROUPS.with(|groups| {
        if !groups.contains(group) {
            group.member.request_quarantine()?;
            start()?;
            groups.push(group.clone());
        }
        Ok(())
    })
}

fn work() {
    let round = || {
        flight::inspect();
        loans::review(true);
        parking::release_passed();
        private::sweep(false);
        Group::all().iter().for_each(|group| group.unmap_retired(&Wait::forever()));
        GROUPS.with(|groups| groups.retain(|group| !group.is_only_clone() || group.has_gpu_mappings()));
    };
    while RETIRED.with(|retired| (!*retired).then(round).is_some()) {
        std::thread::sleep(PERIOD);
    }
}

extern "C" fn retire() {
    if !flight::EXITING.load(Relaxed) {
        let _ = flight::finish_sends(&Wait::forever());
    }
    RETIRED.with(|retired| *retired = true);
}

/// In a forked child, which has no GPU work and no such thread.
pub(super) fn clear() {
    GROUPS.with(Vec::clear);
    STARTED.with(|started| *started = false);
}
