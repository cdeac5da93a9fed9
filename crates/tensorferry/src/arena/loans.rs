//! Things that this process keeps for as long as anyone, in any process, refers to some block.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Hold, Ledger};
use crate::os::Guarded;

/// A review looks at every loan, so calls make one this often at most.
const REVIEW_PERIOD: Duration = Duration::from_millis(10);

type Loan = (Hold, Box<dyn Any + Send>);

static LOANS: Guarded<(Vec<Loan>, Option<Instant>)> = Guarded::new((Vec::new(), None));
static ANY: AtomicBool = AtomicBool::new(false);

/// Keeps `kept` until the block of `hold` has no other reference.
pub(super) fn lend(hold: &Hold, kept: Box<dyn Any + Send>) {
    let hold = hold.clone();
    LOANS.with(|(loans, _)| {
        loans.push((hold, kept));
        ANY.store(true, Relaxed);
    });
}

/// A further hold on the block of a loan that keeps a `T` that `suits`, and that `T`.
pub(super) fn find<T: Clone + 'static>(suits: impl Fn(&Hold, &T) -> bool) -> Option<(Hold, T)> {
    let found = |(hold, kept): &Loan| {
        kept.downcast_ref().filter(|kept| suits(hold, kept)).map(|kept| (hold.clone(), kept.clone()))
    };
    LOANS.with(|(loans, _)| loans.iter().find_map(found))
}

/// Ends the loans that nobody needs any more.
#[inline]
pub(super) fn review(urgent: bool) {
    if ANY.load(Relaxed) {
        let _ended: Vec<_> = LOANS.with(|(loans, reviewed)| {
            if !urgent && reviewed.is_some_and(|then| then.elapsed() < REVIEW_PERIOD) {
                return Vec::new();
            }
            *reviewed = Some(Instant::now());
            let ended = Ledger::with(|ledger| loans.extract_if(.., |(hold, _)| ledger.is_last(hold)).collect());
            ANY.store(!loans.is_empty(), Relaxed);
            ended
        });
    }
}

/// In a forked child, where the loans are the parent's.
pub(super) fn clear() {
    LOANS.with(|(loans, _)| std::mem::forget(std::mem::take(loans)));
    ANY.store(false, Relaxed);
}
