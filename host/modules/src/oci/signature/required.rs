//! Who must have signed a component before it is pulled.

use serde_json::{Value, json};
use witgate_api::model::Identity;
use witgate_evaluate::Glob;

use super::{Keys, ONLY_ATTESTED, TrustedRoots, Verification, Verified, Wanted, entry::Entry, search::search};
use crate::oci::{OciError, session::Session};

/// The keys and identities that one place names. Any one of them will do.
#[derive(Clone, Debug)]
pub(crate) struct Signers {
    /// Where they were given, as in `key of spec.source.publicKey`.
    named: String,
    keys: Option<Keys>,
    identities: Vec<Identity>,
}

impl Signers {
    /// `place` says where a field of this name was given. With no key and no identity, nobody needs to sign.
    pub(in crate::oci) fn new(
        pem: Option<&str>,
        identities: &[Identity],
        place: impl Fn(&str) -> String,
    ) -> Result<Option<Self>, OciError> {
        let keys = pem.map(|pem| Keys::parse(&place("publicKey"), pem)).transpose()?;
        let checked = identities.iter().try_for_each(Identity::check);
        checked.map_err(|problem| OciError::Key { field: place("identities"), problem })?;
        let named = match (&keys, identities) {
            (None, []) => return Ok(None),
            (Some(_), []) => format!("key of {}", place("publicKey")),
            (None, _) => format!("identity of {}", place("identities")),
            (Some(_), _) => format!("key of {} and no identity of {}", place("publicKey"), place("identities")),
        };
        Ok(Some(Self { named, keys, identities: identities.to_vec() }))
    }

    fn include(&self, verified: &Verified) -> bool {
        let Some(signer) = &verified.identity else { return verified.key.is_some() };
        let is_signer = |wanted: &Identity| {
            wanted.issuer == signer.issuer && Glob::any_matches(std::slice::from_ref(&wanted.subject), &signer.subject)
        };
        self.identities.iter().any(is_signer)
    }
}

/// One of each of `signers` must have signed. The default asks for no signature.
#[derive(Clone, Debug, Default)]
pub struct RequiredSignatures {
    pub(crate) signers: Vec<Signers>,
    pub(crate) roots: TrustedRoots,
}

impl RequiredSignatures {
    /// What changes whenever a pulled component must be checked again. Statuses hold a hash of it, so its form for keys
    /// alone is fixed.
    pub(crate) fn terms(&self) -> Value {
        let of = |Signers { keys, identities, .. }: &Signers| {
            let keyless = (!identities.is_empty()).then(|| json!([identities, self.roots.digests()]));
            Value::from_iter(keys.iter().flat_map(Keys::bits).map(|bits| json!(bits)).chain(keyless))
        };
        self.signers.iter().map(of).collect()
    }

    /// Reads no further than it needs to.
    pub(in crate::oci) async fn check(&self, session: &mut Session<'_>, digest: &str) -> Result<(), OciError> {
        if self.signers.is_empty() {
            return Ok(());
        }
        let mut missing: Vec<_> = self.signers.iter().map(|signers| (signers, Verification::default())).collect();
        let mut found = 0;
        let mut take = |entry: Result<Entry, String>| {
            found += 1;
            missing.retain_mut(|(signers, seen)| !self.is_met(signers, &entry, digest, seen));
            missing.is_empty()
        };
        let incomplete = search(session, digest, Wanted::Signatures, &mut take).await?;
        let Some((signers, seen)) = missing.first() else { return Ok(()) };
        if !signers.identities.is_empty() && self.roots.is_empty() {
            return Err(OciError::NoTrustedRoot { signers: signers.named.clone(), digest: digest.to_owned() });
        }
        let found = std::iter::once(found.to_string()).chain(seen.rejected.clone()).collect::<Vec<_>>().join("; ");
        Err(incomplete.unwrap_or(OciError::Unsigned {
            signers: signers.named.clone(),
            digest: digest.to_owned(),
            found,
        }))
    }

    /// If the entry does not do, `seen` notes why.
    fn is_met(&self, signers: &Signers, entry: &Result<Entry, String>, digest: &str, seen: &mut Verification) -> bool {
        seen.add(entry, digest, signers.keys.as_slice(), &self.roots);
        for verified in std::mem::take(&mut seen.verified) {
            if verified.predicate_type.is_some() {
                seen.reject(ONLY_ATTESTED);
            } else if signers.include(&verified) {
                return true;
            } else if let Some(Identity { issuer, subject }) = verified.identity {
                seen.reject(&format!("one is by {subject}, with the issuer {issuer}"));
            }
        }
        false
    }
}
