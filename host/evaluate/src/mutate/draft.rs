//! A review as the mutators so far have left it.

use std::{sync::Arc, time::Instant};

use json_patch::Patch;
use witgate_limits::Limits;
use witgate_semantics::patch::{self, Change};

use crate::{
    Failure, Review,
    input::{ChangeLog, Input},
};

/// Beyond either of these, the request is printed anew. So an engine that joins late has little to catch up on.
const MOST_CHANGES: usize = 256;
const MOST_CHANGED_BYTES: usize = 64 << 10;

/// Its object is printed only for those who need text, and parsed only as far as patches name it.
pub(super) struct Draft {
    original: Review,
    /// None until there has been a patch.
    object: Option<patch::Draft>,
    is_changed: bool,
    /// The request as it was when `log` began.
    start: Arc<str>,
    log: ChangeLog,
    /// The request as it is, as JSON and as a review, if someone has asked since the last change.
    json: Option<Arc<str>>,
    review: Option<Review>,
    /// The review after the last patch that may have changed which policies match.
    last_matched: Option<Review>,
}

impl Draft {
    pub(super) fn of(original: Review) -> Self {
        let start: Arc<str> = original.request.to_json(original.object_json(), true).into();
        let (json, review) = (Some(start.clone()), Some(original.clone()));
        Self {
            original,
            object: None,
            is_changed: false,
            start,
            log: ChangeLog::default(),
            json,
            review,
            last_matched: None,
        }
    }

    pub(super) fn is_changed(&self) -> bool {
        self.is_changed
    }

    pub(super) fn as_last_matched(&self) -> Option<&Review> {
        self.last_matched.as_ref()
    }

    /// The request as it is, for an engine.
    pub(super) fn as_changes(&self) -> Input {
        Input { json: self.start.clone(), changes: Some(self.log.clone()) }
    }

    /// The request as it is, for a compiled guest.
    pub(super) fn as_json(&mut self) -> Input {
        let Self { original, object, json, .. } = self;
        let print = || original.request.to_json(object.as_mut().map(patch::Draft::to_json).as_deref(), true).into();
        Input { json: json.get_or_insert_with(print).clone(), changes: None }
    }

    pub(super) fn review(&mut self) -> Result<Review, Failure> {
        let review = self.review.take().map_or_else(|| self.review_with_pending(), Ok)?;
        Ok(self.review.insert(review).clone())
    }

    /// The review with a patch that has been neither kept nor undone.
    pub(super) fn review_with_pending(&mut self) -> Result<Review, Failure> {
        let Some(object) = &mut self.object else { return Ok(self.original.clone()) };
        Ok(self.original.with_json(object.to_json()).map_err(patch::Error::invalid_object)?)
    }

    /// Unless it fails or changes nothing, [`Self::keep`] or [`Self::undo`] must follow.
    pub(super) fn apply(
        &mut self,
        patch: &str,
        is_tenants: bool,
        limits: &Limits,
        deadline: Instant,
    ) -> Result<Vec<Change>, Failure> {
        let object = match &mut self.object {
            Some(object) => object,
            none => none.insert(patch::Draft::new(self.original.object_json().unwrap_or_default())?),
        };
        Ok(object.apply(patch, is_tenants, limits, || Instant::now() >= deadline)?)
    }

    /// The bytes that findings will hold if these changes are kept.
    pub(super) fn cost_of(&self, changes: &[Change]) -> usize {
        let bytes = changes.iter().map(Change::bytes).sum();
        if self.has_room_for(changes) { bytes } else { 2 * bytes + self.start.len() }
    }

    fn has_room_for(&self, changes: &[Change]) -> bool {
        self.log.count() + changes.len() <= MOST_CHANGES
            && self.log.bytes() + changes.iter().map(Change::bytes).sum::<usize>() <= MOST_CHANGED_BYTES
    }

    /// `matched` is the review with these changes, if they may change which policies match.
    pub(super) fn keep(&mut self, changes: Arc<[Change]>, matched: Option<Review>) {
        (self.is_changed, self.json, self.review) = (true, None, matched.clone());
        self.last_matched = matched.or(self.last_matched.take());
        if self.has_room_for(&changes) {
            self.log = self.log.with(changes);
        } else {
            (self.start, self.log) = (self.as_json().json, ChangeLog::default());
        }
    }

    pub(super) fn undo(&mut self) {
        self.object.iter_mut().for_each(patch::Draft::undo);
    }

    /// The patch from the original object to this one with `further` applied.
    pub(super) fn into_patch(self, further: &Patch) -> Result<Patch, Failure> {
        Ok(self.object.map_or_else(|| Ok(further.clone()), |object| object.into_patch(further))?)
    }
}
