//! Finds and verifies what cosign and GitHub leave beside an image or a component: signatures and attestations, made
//! with a key or keyless.
//!
//! - Only the registry is asked. Keys and trusted roots are given, and no log or authority is ever called.
//! - Whatever verifies has signed a statement about this digest. What a registry says about an entry proves nothing.
//! - An entry that is junk hides no other. When a bound or an error leaves one unread, the result says so.

mod crypto;
mod entry;
mod keyless;
mod keys;
mod required;
mod roots;
mod search;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use entry::Entry;
pub use keys::Keys;
pub use required::RequiredSignatures;
pub(crate) use required::Signers;
pub use roots::TrustedRoots;
pub(super) use roots::VARIABLE as TRUSTED_ROOT_VARIABLE;
use serde::Serialize;
use serde_json::value::RawValue;
use witgate_api::model::Identity;

use super::{OciError, error::quoted, session::Session};

const MOST_REASONS: usize = 4;
const ONLY_ATTESTED: &str = "one is an attestation, which is not a signature";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wanted {
    /// Saves the download of attestations, which can be large.
    Signatures,
    SignaturesAndAttestations,
}

/// What a repository holds about one digest, not yet verified.
#[derive(Debug)]
pub struct Material {
    digest: String,
    /// An error says why an entry can never count.
    entries: Vec<Result<Entry, String>>,
    incomplete: Option<OciError>,
}

#[derive(Debug, Default)]
pub struct Verification {
    pub verified: Vec<Verified>,
    /// The first few reasons why other entries did not verify, for a message.
    pub rejected: Vec<String>,
    /// If it is set, a signer who is not among `verified` may have signed all the same.
    pub incomplete: Option<OciError>,
}

/// A signature or an attestation, and who made it: a key, or else an identity.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verified {
    /// An index into the keys that were given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<Identity>,
    /// What the identity's certificate says about the build.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub claims: BTreeMap<&'static str, String>,
    /// When the identity signed, according to a log or a timestamp. In RFC 3339.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// Set for an attestation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicate_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicate: Option<Box<RawValue>>,
}

impl Material {
    /// The caller bounds the time.
    pub(super) async fn fetch(session: &mut Session<'_>, digest: &str, wanted: Wanted) -> Result<Self, OciError> {
        let mut entries = Vec::new();
        let mut take = |entry| {
            entries.push(entry);
            false
        };
        match search::search(session, digest, wanted, &mut take).await? {
            Some(error) if entries.is_empty() => Err(error),
            incomplete => Ok(Self { digest: digest.to_owned(), entries, incomplete }),
        }
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        let held = self.entries.iter().map(|entry| entry.as_ref().map_or_else(String::len, Entry::size));
        size_of::<Self>() + size_of_val(self.entries.as_slice()) + held.sum::<usize>()
    }

    /// Why the repository may hold more.
    pub fn incomplete(&self) -> Option<&OciError> {
        self.incomplete.as_ref()
    }

    pub fn verify(&self, keys: &[Keys], roots: &TrustedRoots) -> Verification {
        let mut verification = Verification { incomplete: self.incomplete.clone(), ..Verification::default() };
        self.entries.iter().for_each(|entry| verification.add(entry, &self.digest, keys, roots));
        verification
    }
}

impl Verification {
    fn add(&mut self, entry: &Result<Entry, String>, digest: &str, keys: &[Keys], roots: &TrustedRoots) {
        let entry = match entry {
            Ok(entry) => entry,
            Err(reason) => return self.reject(reason),
        };
        let message = entry.message();
        let by_keys = keys.iter().enumerate().filter(|(_, keys)| keys.have_signed(&message, &entry.signature));
        let mut signers: Vec<_> = by_keys.map(|(key, _)| Verified { key: Some(key), ..Verified::default() }).collect();
        match by_identity(entry, digest, roots) {
            Ok(verified) => signers.push(verified),
            Err(reasons) if signers.is_empty() => return reasons.iter().for_each(|reason| self.reject(reason)),
            Err(_) => {}
        }
        let (predicate_type, predicate) = entry.attested().unzip();
        self.verified.extend(signers.into_iter().map(|signer| Verified {
            predicate_type: predicate_type.map(str::to_owned),
            predicate: predicate.flatten().map(RawValue::to_owned),
            ..signer
        }));
    }

    fn reject(&mut self, reason: &str) {
        let reason = quoted(reason);
        if self.rejected.len() < MOST_REASONS && !self.rejected.contains(&reason) {
            self.rejected.push(reason);
        }
    }
}

/// The error has each root's objection.
fn by_identity(entry: &Entry, digest: &str, roots: &TrustedRoots) -> Result<Verified, Vec<String>> {
    let evidence = match &entry.evidence {
        None => return Err(vec!["one is by another key".to_owned()]),
        Some(Err(reason)) => return Err(vec![reason.clone()]),
        Some(Ok(_)) if roots.is_empty() => return Err(vec!["one is keyless, and there is no trusted root".to_owned()]),
        Some(Ok(evidence)) => evidence,
    };
    let mut reasons = Vec::new();
    let vouched = |root| evidence.verify(entry, digest, root).map_err(|reason| reasons.push(reason)).ok();
    let verified = roots.iter().find_map(vouched);
    verified.ok_or(reasons)
}
