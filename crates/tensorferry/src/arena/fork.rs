//! Fork: the child is made a member, holding what the parent holds, before either side runs on.

use std::time::Duration;

use super::{Block, Group, Ledger, flight, janitor, loans, parking, private, uninherited};
use crate::group::Enrolment;
use crate::os::{AfterFork, Side};
use crate::shared::{Control, Id, Kind, MemberId, Space};
use crate::testing::kill_point;
use crate::{Error, Result, Wait};

const HOLDS_PER_STEP: usize = 1024;

/// Runs while no other thread can change what this process holds. It gives up if a group's lock stays
/// busy, because a keeper that is a thread of this process cannot repair that lock meanwhile.
pub(super) fn prepare() -> Option<AfterFork> {
    let mut groups = Vec::new();
    for group in Group::all() {
        let control = group.control();
        // A child cannot use the parent's GPU, so it must not keep GPU memory from being reused.
        let is_usable =
            |id: &Id| control.descriptor(*id).is(Kind::Queue) || control.segment_of(*id).space() == Space::HOST;
        let (inherited, others): (Vec<_>, Vec<_>) =
            Ledger::with(|ledger| ledger.held(&group)).into_iter().partition(is_usable);
        let enrolment = enrol_child(&group, &inherited).ok()?;
        groups.push((group, enrolment, others));
    }
    Some(Box::new(move |side| {
        if side == Side::Child {
            for (group, enrolment, others) in groups {
                group.member.move_to(enrolment);
                group.forget_gpu_mappings();
                Ledger::with(|ledger| ledger.disown(&group, &others));
            }
            Block::forget_gpus();
            janitor::clear();
            flight::clear();
            loans::clear();
            private::clear();
            parking::clear();
            uninherited::clear();
        }
    }))
}

/// A child that cannot have a seat keeps its tensors, as the group holds them for good, but cannot use the group.
fn enrol_child(group: &Group, inherited: &[Id]) -> Result<Option<Enrolment>> {
    let enrolment = group.member.enrol_another().ok();
    match hold_all(group, enrolment.as_ref().map_or(Control::KEEPER, |enrolment| enrolment.seat), inherited) {
        Err(Error::Timeout) if group.member.has_keeper() => return Err(Error::Timeout),
        Err(_) => {
            // With no keeper, nothing but this process can release them.
            Ledger::with(|ledger| inherited.iter().for_each(|id| std::mem::forget(ledger.adopt(group, *id))));
            return Ok(None);
        }
        Ok(()) => kill_point("enrolled a child"),
    }
    Ok(enrolment)
}

fn hold_all(group: &Group, seat: MemberId, ids: &[Id]) -> Result<()> {
    ids.chunks(HOLDS_PER_STEP).try_for_each(|step| {
        let tx = group.member.begin(&Wait::timeout(Duration::ZERO))?;
        step.iter().for_each(|id| tx.hold(seat, *id));
        tx.commit();
        Ok(())
    })
}
