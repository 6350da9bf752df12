//! Who signs without a key.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

// The signer of a keyless signature, or a pattern for signers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    /// The OIDC issuer that vouched for the signer, such as `https://token.actions.githubusercontent.com`.
    pub issuer: String,
    /// The signer's email address or URI. It may start or end with `*`.
    pub subject: String,
}

impl Identity {
    /// Whether it is a pattern that can mean what its author meant.
    pub fn check(&self) -> Result<(), &'static str> {
        let fixed = self.subject.strip_prefix('*').or(self.subject.strip_suffix('*')).unwrap_or(&self.subject);
        if self.issuer.is_empty() || self.issuer.contains('*') {
            Err("an issuer must be written in full, as in https://token.actions.githubusercontent.com")
        } else if fixed.is_empty() {
            Err("a subject must name the signer, because anyone can get a certificate")
        } else if fixed.contains('*') {
            Err("a subject may have one *, at its start or at its end")
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_names_its_issuer_and_a_part_of_its_subject() {
        let check = |issuer: &str, subject: &str| Identity { issuer: issuer.into(), subject: subject.into() }.check();
        for subject in ["ci@example.com", "*@example.com", "https://example.com/team/*"] {
            assert_eq!(check("https://example.com", subject), Ok(()));
        }
        for (issuer, subject, cause) in [
            ("", "ci@example.com", "in full"),
            ("https://*.example.com", "ci@example.com", "in full"),
            ("https://example.com", "", "anyone"),
            ("https://example.com", "*", "anyone"),
            ("https://example.com", "**", "one *"),
            ("https://example.com", "*team*", "one *"),
            ("https://example.com", "https://example.com/*/app", "one *"),
        ] {
            assert!(check(issuer, subject).unwrap_err().contains(cause), "{issuer} {subject}");
        }
    }
}
