//! What the keeper does for a member that has died.

use std::time::{Duration, Instant};

use super::vault::Vault;
use crate::os::{self, Handle, Pollable};
use crate::shared::{Control, Id, MemberId};
use crate::testing::kill_point;

/// A process that is still there after this long has executed another program, which ended its GPU work.
const QUARANTINE_LIMIT: Duration = Duration::from_secs(30);

/// What a dead member has left to release.
pub(super) struct Estate {
    member: MemberId,
    held: Vec<Id>,
    /// Present while the member's GPU work may still be running, which outlasts its connection.
    quarantine: Option<Handle>,
    opened: Instant,
}

impl Estate {
    /// Frees the dead member's locks. This never waits, so it can unblock whatever else is stuck.
    pub fn open(control: &Control, vault: &Vault, member: MemberId, exit_watch: Option<Handle>) -> Self {
        control.repair(member, |id| vault.queue(control, id));
        kill_point("repaired the control region");
        for queue in control.held_by(member).filter_map(|id| vault.queue(control, id)) {
            queue.repair(member);
        }
        Self { member, held: Vec::new(), quarantine: exit_watch, opened: Instant::now() }
    }

    /// Releases what it can without waiting, and says whether everything is released.
    pub fn settle(&mut self, control: &Control, vault: &Vault) -> bool {
        let is_running = |watch: &Handle| os::wait_for_any(&[watch.source()], Duration::ZERO) == [false];
        if self.quarantine.as_ref().is_some_and(is_running) && self.opened.elapsed() < QUARANTINE_LIMIT {
            return false;
        }
        self.quarantine = None;
        loop {
            let Some(tx) = control.begin(Control::KEEPER) else { return false };
            if self.held.is_empty() {
                self.held.extend(tx.held_by(self.member));
            }
            let Some(&id) = self.held.last() else {
                tx.vacate(self.member);
                return true;
            };
            if let Some(fence) = vault.fence(control, id) {
                fence.abandon(self.member);
            }
            if tx.release(self.member, id) {
                self.held.pop();
            }
            tx.commit();
        }
    }
}
