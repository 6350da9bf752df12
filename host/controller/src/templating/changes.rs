//! Wakes a worker. Changes are merged while they wait, so a flood of events costs one pass for each subject.

use std::{collections::HashMap, sync::Arc};

use witgate_reconcile::ObjectKey;

use super::causes::Chain;

pub(crate) type ChangeQueue = crate::changes::ChangeQueue<Changes>;
pub(crate) type Subject = Arc<ObjectKey>;

#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) subjects: HashMap<Subject, Trigger>,
    /// The template's module, or the state of the watch of its subjects, has changed.
    pub(crate) reload: bool,
}

impl ChangeQueue {
    pub(crate) fn wake(&self, subject: Subject, trigger: Trigger) {
        self.add(|changes| changes.subjects.entry(subject).or_default().merge(trigger));
    }

    pub(crate) fn reload(&self) {
        self.add(|changes| changes.reload = true);
    }
}

/// Why a subject needs a pass.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trigger {
    /// An object that the subject's render looked up has changed.
    pub(crate) render: bool,
    pub(crate) chain: Chain,
}

impl Trigger {
    pub(crate) fn merge(&mut self, other: Self) {
        self.render |= other.render;
        self.chain = std::mem::take(&mut self.chain).longer(other.chain);
    }
}
