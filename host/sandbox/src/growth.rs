//! Lets a caller decide when the guests on its thread may grow large, so that it can bound their sum.

use std::{cell::RefCell, time::Instant};

/// A guest is large once it has more than the `memory` limit divided by this.
pub(crate) const SMALL_PART: usize = 8;

type Permission = Box<dyn FnMut(Instant) -> bool>;

thread_local! {
    static PERMISSION: RefCell<Option<Permission>> = const { RefCell::new(None) };
}

/// Runs `work`, whose guests need `may_be_large` to agree before they have more than an eighth of their memory. That
/// may block until the deadline that it is given, and is dropped when `work` ends.
pub fn with_growth_permission<T>(may_be_large: impl FnMut(Instant) -> bool + 'static, work: impl FnOnce() -> T) -> T {
    struct Ending;
    impl Drop for Ending {
        fn drop(&mut self) {
            PERMISSION.take();
        }
    }
    PERMISSION.set(Some(Box::new(may_be_large)));
    let _ending = Ending;
    work()
}

pub(crate) fn may_be_large(deadline: Instant) -> bool {
    PERMISSION.with_borrow_mut(|permission| permission.as_mut().is_none_or(|ask| ask(deadline)))
}
