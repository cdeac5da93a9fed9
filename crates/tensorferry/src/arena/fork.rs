//! Fork: the child is made a member, holding what the parent holds, before either side runs on.

use super::{Group, Ledger, flight, parking};
use crate::group::Enrolment;
use crate::os::{AfterFork, Side};
use crate::shared::{Id, Kind, Space};
use crate::testing::kill_point;
use crate::{Result, Wait};

const HOLDS_PER_STEP: usize = 1024;

/// Runs while no other thread can change what this process holds.
pub(super) fn prepare() -> AfterFork {
    let enrol = |group: Group| {
        let held = Ledger::with(|ledger| ledger.held(&group));
        let enrolment = enrol_child(&group, &held).ok();
        if enrolment.is_none() {
            // The child cannot hold these itself, so this process never releases them.
            Ledger::with(|ledger| held.iter().for_each(|id| std::mem::forget(ledger.adopt(&group, *id))));
        }
        (group, enrolment)
    };
    let groups: Vec<_> = Group::all().into_iter().map(enrol).collect();
    Box::new(move |side| {
        if side == Side::Child {
            for (group, enrolment) in groups {
                group.member.move_to(enrolment);
                group.forget_gpu_mappings();
            }
            Group::forget_gpus();
            flight::clear();
            parking::clear();
        }
    })
}

fn enrol_child(group: &Group, held: &[Id]) -> Result<Enrolment> {
    let (enrolment, parent) = (group.member.enrol_another()?, group.member.seat()?);
    for step in held.chunks(HOLDS_PER_STEP) {
        let tx = group.member.begin(&Wait::forever())?;
        // A child cannot use the parent's GPU, so it must not keep GPU memory from being reused.
        let is_usable = |id: Id| tx.descriptor(id).is(Kind::Queue) || tx.segment_of(id).space() == Space::HOST;
        step.iter().filter(|id| tx.holds(parent, **id) && is_usable(**id)).for_each(|id| tx.hold(enrolment.seat, *id));
        tx.commit();
    }
    kill_point("enrolled a child");
    Ok(enrolment)
}
