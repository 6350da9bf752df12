//! What `witgate migrate check` says about leaving one product.

use serde::Serialize;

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
    pub fn is_blocked(&self) -> bool {
        self.concerns.iter().any(|concern| concern.level == Level::Unsupported)
    }
}
