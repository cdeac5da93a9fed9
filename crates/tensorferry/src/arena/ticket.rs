//! References kept for a process that has not opened them yet.

use super::{Group, Hold, Ledger, loans, table_full};
use crate::os::Handle;
use crate::shared::{Control, Id, Kind, Lane, MemberId};
use crate::{Error, Result, Wait};

/// Stands in for a process that is still starting.
///
/// While any copy of its [`handle`](Self::handle) is open, the group stays alive, and so do the
/// tickets issued in its name. Let the child inherit the handle and close it here: if the child
/// then dies before it opens them, they are released.
pub struct Bearer {
    group: Group,
    seat: MemberId,
    handle: Handle,
}

impl Bearer {
    /// Takes a seat in `group`.
    pub fn new(group: &Group) -> Result<Self> {
        let enrolment = group.member.enrol_another()?;
        Ok(Self { group: group.clone(), seat: enrolment.seat, handle: enrolment.lifeline.into_handle() })
    }

    /// The group that it is a member of.
    pub fn group(&self) -> &Group {
        &self.group
    }

    pub(crate) fn seat(&self) -> MemberId {
        self.seat
    }

    /// What keeps it in that group.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}

/// A bearer that travels in another group's messages, and so lasts for as long as any of them.
#[derive(Clone)]
pub(crate) struct Escort {
    pub group: Group,
    pub seat: MemberId,
}

impl Escort {
    /// An escort in `group`, and the block of `carrier` that keeps it. Messages in flight share one.
    pub fn engage(carrier: &Group, group: &Group, wait: &Wait<'_>) -> Result<(Hold, Self)> {
        if let Some(engaged) = loans::find(|hold, escort: &Self| hold.group == *carrier && escort.group == *group) {
            return Ok(engaged);
        }
        let Bearer { group, seat, handle } = Bearer::new(group)?;
        let (hold, escort) = (carrier.attach(&handle, Some(group.control().name()), wait)?, Self { group, seat });
        loans::lend(&hold, Box::new(escort.clone()));
        Ok((hold, escort))
    }
}

/// The plain data that redeems a ticket.
#[derive(Clone, Copy)]
pub(crate) struct Stub {
    pub group: u128,
    pub bearer: MemberId,
    pub ticket: Id,
    pub serial: u32,
    pub block: Id,
}

impl Stub {
    /// `bearer` is a seat in the block's group.
    pub fn issue(hold: &Hold, bearer: Option<MemberId>, wait: &Wait<'_>) -> Result<Self> {
        let tx = hold.group.member.begin(wait)?;
        let (bearer, serial) = (bearer.unwrap_or(Control::KEEPER), tx.serial());
        let ticket = tx.issue_ticket(bearer, hold.id, serial).map_err(table_full)?;
        tx.commit();
        Ok(Self { group: hold.group.control().name(), bearer, ticket, serial, block: hold.id })
    }

    pub fn redeem(self, wait: &Wait<'_>) -> Result<Hold> {
        let group = Group::join(self.group, wait).map_err(|error| match error {
            Error::KeeperLost => Error::TicketExpired("its group has ended, or has lost its keeper"),
            error => error,
        })?;
        self.redeem_in(&group, wait)
    }

    /// As [`Self::redeem`], in its group, which this process has joined.
    pub fn redeem_in(self, group: &Group, wait: &Wait<'_>) -> Result<Hold> {
        group.retry(wait, || {
            Ledger::with(|ledger| {
                let (seat, tx) = (group.member.seat()?, group.try_begin()?);
                let is_live = tx.is_id(self.ticket)
                    && tx.is_member(self.bearer)
                    && tx.descriptor(self.ticket).is(Kind::Ticket)
                    && tx.descriptor(self.ticket).target.get() == self.serial
                    && tx.holds(self.bearer, self.ticket)
                    && tx.claims(self.ticket, Lane::Cargo).next() == Some(self.block);
                if !is_live {
                    return Err(Error::TicketExpired(
                        "it was opened before, or the process that it was made for has ended",
                    )
                    .into());
                }
                tx.take_claim(self.ticket, seat);
                let released = tx.release(self.bearer, self.ticket);
                debug_assert!(released);
                tx.commit();
                Ok(ledger.adopt(group, self.block))
            })
        })
    }
}
