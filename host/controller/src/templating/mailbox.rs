//! Wake-ups for one worker. They coalesce by subject, so a flood of events costs one pass for each.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;
use witgate_reconcile::ObjectKey;

use crate::templating::causes::Chain;

pub(crate) type Subject = Arc<ObjectKey>;

/// Why a subject needs a pass.
#[derive(Clone, Debug, Default)]
pub(crate) struct Why {
    /// Something that it looked up has changed.
    pub(crate) render: bool,
    pub(crate) chain: Chain,
}

impl Why {
    pub(crate) fn merge(&mut self, other: Self) {
        *self =
            Self { render: self.render || other.render, chain: std::mem::take(&mut self.chain).longer(other.chain) };
    }
}

#[derive(Default)]
pub(crate) struct Mail {
    pub(crate) subjects: HashMap<Subject, Why>,
    /// The template's module, or the state of the watch of its subjects, has changed.
    pub(crate) reload: bool,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    mail: Mutex<Mail>,
    arrived: Notify,
}

impl Mailbox {
    pub(crate) fn wake(&self, subject: Subject, why: Why) {
        self.mail.lock().subjects.entry(subject).or_default().merge(why);
        self.arrived.notify_one();
    }

    pub(crate) fn reload(&self) {
        self.mail.lock().reload = true;
        self.arrived.notify_one();
    }

    pub(crate) fn take(&self) -> Mail {
        std::mem::take(&mut self.mail.lock())
    }

    pub(crate) async fn arrival(&self) {
        self.arrived.notified().await;
    }
}
