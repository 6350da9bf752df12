//! What `witgate migrate check` says about leaving another project.

use serde::Serialize;

use crate::{format::Mode, installation::Installation};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub product: &'static str,
    /// What was found, and what witgate does about it now. Each is a sentence.
    pub state: Vec<String>,
    /// The worst first.
    pub concerns: Vec<Concern>,
    pub next_step: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Concern {
    pub level: Level,
    /// An object or a setting.
    pub about: String,
    /// The cause and the fix.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Level {
    /// It will not work under witgate.
    Unsupported,
    /// It will work differently.
    AtRisk,
}

impl Report {
    pub fn new(product: &'static str) -> Self {
        Self { product, state: Vec::new(), concerns: Vec::new(), next_step: String::new() }
    }

    pub fn note(&mut self, level: Level, about: impl ToString, message: impl ToString) {
        self.concerns.push(Concern { level, about: about.to_string(), message: message.to_string() });
    }

    pub fn note_mode(&mut self, installation: &Installation, mode: Mode) {
        self.state.push(match installation.deployment {
            Some(_) => format!("witgate's mode for its kinds is {}.", mode.name()),
            None => format!("witgate is not installed in {}.", installation.namespace),
        });
    }

    /// `next_step` holds unless something is unsupported.
    pub fn finish(mut self, next_step: &str) -> Self {
        self.concerns.sort();
        self.concerns.dedup();
        let fix_first = "Fix or remove what is unsupported, and check again.";
        self.next_step = if self.is_blocked() { fix_first } else { next_step }.to_owned();
        self
    }

    pub fn is_blocked(&self) -> bool {
        self.concerns.iter().any(|concern| concern.level == Level::Unsupported)
    }
}
