//! The host's answers, for the functions that ask it.

use std::{cell::RefCell, rc::Rc};

use serde::de::DeserializeOwned;
use witgate_engine_kit::{Found, Lookups, Query};

/// The JSON of an answer's objects.
pub(crate) type Objects = Rc<[String]>;

// An overload is a plain function, so it has no other way to the answers.
thread_local!(static LOOKUPS: RefCell<Option<Lookups<Objects>>> = const { RefCell::new(None) });

/// Runs `evaluate` with these answers. Without any, each question is an error.
pub(crate) fn answering<T>(lookups: Option<&Lookups<Objects>>, evaluate: impl FnOnce() -> T) -> T {
    let outer = LOOKUPS.replace(lookups.cloned());
    let result = evaluate();
    LOOKUPS.set(outer);
    result
}

pub(super) fn current() -> Option<Lookups<Objects>> {
    LOOKUPS.with_borrow(Clone::clone)
}

/// The one object in the answer to `query`.
pub(super) fn first<T: DeserializeOwned>(lookups: &Lookups<Objects>, query: Query) -> Result<T, String> {
    let objects = match lookups.find(query).map_err(|unanswered| unanswered.to_string())? {
        Found::Json(objects) => &objects[..],
        Found::Kept(objects) => objects.as_ref().map_err(String::clone)?,
    };
    let json = objects.first().ok_or("the answer is empty")?;
    serde_json::from_str(json).map_err(|error| format!("the answer cannot be read: {error}"))
}
