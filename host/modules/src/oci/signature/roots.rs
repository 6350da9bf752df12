//! The authorities and logs that keyless signatures are checked against.
//!
//! None is built in. A copy would go stale in silence, and would keep trusting a key that has been withdrawn.

use std::{env, fmt, fs::File, io::Read, path::Path, sync::Arc};

use sigstore_verify::{VerificationPolicy, Verifier, trust_root::TrustedRoot};

use super::crypto;
use crate::oci::{OciError, error::quoted};

/// Names the files of the commands that run on a user's machine, as `PATH` names directories.
pub(in crate::oci) const VARIABLE: &str = "WITGATE_TRUSTED_ROOT";
const MEDIA_TYPE: &str = "application/vnd.dev.sigstore.trustedroot";
const LARGEST_FILE: usize = 1 << 20;

/// A keyless signature counts if one of them alone vouches for all of it.
#[derive(Clone, Default)]
pub struct TrustedRoots(Arc<Vec<Root>>);

pub(super) struct Root {
    pub(super) verifier: Verifier,
    pub(super) policy: VerificationPolicy,
    digest: String,
}

impl TrustedRoots {
    /// From the values of the controller's `--trusted-root`, each of which is a path or the JSON itself.
    pub fn of_flags(values: &[String]) -> Result<Self, OciError> {
        Self::join(values.iter().zip(1..).map(|(value, number)| match Self::is_json(value) {
            true => parse(value).map_err(|problem| refuse(format!("--trusted-root number {number}"), problem)),
            false => read("--trusted-root", value.as_ref()),
        }))
    }

    /// The texts that an export holds, and the files that the user's environment names.
    pub fn of_user(exported: &[String]) -> Result<Self, OciError> {
        let texts = exported.iter().map(|text| parse(text).map_err(|problem| refuse("the export".to_owned(), problem)));
        let named = env::var_os(VARIABLE).unwrap_or_default();
        let paths = env::split_paths(&named).filter(|path| !path.as_os_str().is_empty());
        Self::join(texts.chain(paths.map(|path| read(VARIABLE, &path))))
    }

    /// Whether a value of `--trusted-root` is the root itself, and not its path.
    pub fn is_json(value: &str) -> bool {
        value.starts_with('{')
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn join(parts: impl Iterator<Item = Result<Vec<Root>, OciError>>) -> Result<Self, OciError> {
        Ok(Self(Arc::new(parts.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Root> {
        self.0.iter()
    }

    /// They change with what is trusted, and not with the layout of its file.
    pub(super) fn digests(&self) -> Vec<&str> {
        self.iter().map(|root| root.digest.as_str()).collect()
    }
}

impl fmt::Debug for TrustedRoots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TrustedRoots").field(&self.digests()).finish()
    }
}

impl Root {
    fn new(root: &TrustedRoot) -> Result<Self, String> {
        if !root.media_type.starts_with(MEDIA_TYPE) {
            return Err(format!("its mediaType is not {MEDIA_TYPE}…"));
        }
        if root.certificate_authorities.is_empty() {
            return Err("it has no certificateAuthorities".to_owned());
        }
        if root.tlogs.is_empty() && root.timestamp_authorities.is_empty() {
            return Err("it has neither tlogs nor timestampAuthorities, so no signature has a time".to_owned());
        }
        // GitHub's own instance has no logs. It is the root that says so, and never the signature.
        let mut policy = VerificationPolicy::any_identity();
        if root.tlogs.is_empty() {
            policy = policy.skip_tlog_unsafe();
        }
        if root.ctlogs.is_empty() {
            policy = policy.skip_sct();
        }
        crypto::install();
        let verifier = Verifier::new(root).map_err(|error| error.to_string())?;
        let digest = witgate_sandbox::digest(&serde_json::to_vec(root).map_err(|error| error.to_string())?);
        Ok(Self { verifier, policy, digest })
    }
}

fn read(setting: &str, path: &Path) -> Result<Vec<Root>, OciError> {
    let mut text = String::new();
    let size = File::open(path).and_then(|file| file.take(LARGEST_FILE as u64 + 1).read_to_string(&mut text));
    let roots = match size {
        Ok(size) if size > LARGEST_FILE => Err("it is larger than 1 MiB".to_owned()),
        Ok(_) => parse(&text),
        Err(error) => Err(error.to_string()),
    };
    roots.map_err(|problem| refuse(format!("{setting} {}", path.display()), problem))
}

/// A text may hold several roots in a row, as `gh attestation trusted-root` prints them.
fn parse(text: &str) -> Result<Vec<Root>, String> {
    let documents = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter::<TrustedRoot>();
    let roots = documents.map(|root| Root::new(&root.map_err(|error| error.to_string())?));
    let roots = roots.collect::<Result<Vec<_>, _>>()?;
    if roots.is_empty() { Err("it is empty".to_owned()) } else { Ok(roots) }
}

fn refuse(place: String, problem: String) -> OciError {
    OciError::Invalid(format!("{place}: cannot use it as a trusted_root.json: {}", quoted(&problem)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use sigstore_verify::trust_root::{SIGSTORE_GITHUB_TRUSTED_ROOT, SIGSTORE_PRODUCTION_TRUSTED_ROOT};

    use super::*;

    #[test]
    fn the_public_root_demands_its_logs_and_githubs_has_none_to_demand() {
        let both = format!("{SIGSTORE_PRODUCTION_TRUSTED_ROOT}\n{SIGSTORE_GITHUB_TRUSTED_ROOT}");
        let roots = TrustedRoots::of_flags(&[both]).unwrap();
        assert_eq!(Vec::from_iter(roots.iter().map(|root| root.policy.verifies_tlog())), [true, false]);
    }

    #[test]
    fn a_faulty_root_is_refused_with_its_place_and_the_cause() {
        let changed = |pointer: &str, value: Value| {
            let mut root: Value = serde_json::from_str(SIGSTORE_PRODUCTION_TRUSTED_ROOT).unwrap();
            root["timestampAuthorities"] = json!([]);
            *root.pointer_mut(pointer).unwrap() = value;
            root.to_string()
        };
        for (value, place, cause) in [
            ("absent.json".to_owned(), "absent.json", "No such file"),
            ("/dev/null".to_owned(), "/dev/null", "it is empty"),
            ("/dev/zero".to_owned(), "/dev/zero", "larger than 1 MiB"),
            (r#"{"signed": {}}"#.to_owned(), "number 2", "missing field `mediaType`"),
            (changed("/mediaType", json!("text/plain")), "number 2", "its mediaType"),
            (changed("/certificateAuthorities", json!([])), "number 2", "no certificateAuthorities"),
            (changed("/tlogs", json!([])), "number 2", "neither tlogs nor"),
            (changed("/tlogs/0/publicKey/rawBytes", json!("AAAA")), "number 2", "invalid key"),
        ] {
            let error = TrustedRoots::of_flags(&[changed("/ctlogs", json!([])), value]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("--trusted-root {place}: ")) && error.contains(cause), "{error}");
        }
    }
}
