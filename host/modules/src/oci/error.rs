use witgate_cluster::outbound::{causes, describe};
use witgate_limits::Breach;

use super::signature::TRUSTED_ROOT_VARIABLE;

/// Why a registry gave or took no component. No message holds a credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OciError {
    #[error("it is not among the registries that witgate may pull from")]
    NotAllowed,
    /// `list` is the field of a registry's entry that would allow it.
    #[error("the registry leads on to {origin}, which is not allowed")]
    HostNotAllowed { origin: String, list: &'static str },
    #[error("{0}")]
    PullSecret(String),
    #[error("{0}")]
    Denied(String),
    #[error("the registry does not have it ({0})")]
    NotFound(String),
    #[error("no TLS connection could be made: {0}")]
    Tls(String),
    #[error("the registry does not speak TLS")]
    NoTls,
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Invalid(String),
    #[error("the component {0}")]
    TooLarge(Breach),
    #[error("{field}: {problem}")]
    Key { field: String, problem: &'static str },
    /// `found` is a count, and why those do not do.
    #[error("no {signers} has signed {digest} (signatures found: {found})")]
    Unsigned { signers: String, digest: String, found: String },
    #[error("no {signers} is known to have signed {digest}, because there is no trusted root")]
    NoTrustedRoot { signers: String, digest: String },
    /// A signature may be among what was not read.
    #[error("not every signature and attestation could be read: {0}")]
    Unread(String),
}

impl OciError {
    /// The reason of a `Ready` condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NotAllowed | Self::HostNotAllowed { .. } => "RegistryNotAllowed",
            Self::PullSecret(_) | Self::Denied(_) => "PullDenied",
            Self::NotFound(_) => "ModuleNotFound",
            Self::Tls(_) | Self::NoTls | Self::Unavailable(_) | Self::Unread(_) => "RegistryUnavailable",
            Self::Invalid(_) | Self::TooLarge(_) => "InvalidModule",
            Self::Key { .. } => "InvalidSpec",
            Self::Unsigned { .. } | Self::NoTrustedRoot { .. } => "NotSigned",
        }
    }

    /// With the fix, for the owner of a policy or template in a cluster.
    pub fn in_cluster(&self) -> String {
        self.with_entry_in("`registries`")
    }

    /// As [`Self::in_cluster`]. `values` names the chart's values that may list the registry.
    pub(crate) fn with_entry_in(&self, values: &str) -> String {
        let entry = format!("the registry's entry in the chart's {values}");
        match self {
            Self::NotAllowed => format!(
                "{self}; have the cluster's administrator add it to the chart's `registries`, or upload the file with \
                 `witgate push` and set spec.source.module"
            ),
            Self::HostNotAllowed { list, .. } => {
                format!("{self}; the cluster's administrator can add it to {list} of {entry}")
            }
            Self::Denied(_) => format!("{self}; name a Secret that may pull it in spec.source.pullSecret"),
            Self::Tls(_) => {
                format!("{self}; the cluster's administrator can give a private authority as ca in {entry}")
            }
            Self::NoTls => format!("{self}; the cluster's administrator can set plainHTTP in {entry}"),
            Self::Unavailable(_) => format!("{self}; it is tried again until the registry answers"),
            Self::NoTrustedRoot { .. } => {
                format!("{self}; the cluster's administrator can add one to the chart's `trustedRoots`")
            }
            _ => self.anywhere(),
        }
    }

    /// With the fix, for whoever runs the command.
    pub fn in_terminal(&self, host: &str) -> String {
        match self {
            Self::Denied(_) => format!("{self}; log in with `docker login {host}` or `oras login {host}`"),
            Self::Tls(_) => format!("{self}; name a private authority's certificate in SSL_CERT_FILE"),
            Self::NoTls => format!("{self}; to do without, set WITGATE_PLAIN_HTTP={host}"),
            Self::NoTrustedRoot { .. } => format!("{self}; name a trusted_root.json in {TRUSTED_ROOT_VARIABLE}"),
            _ => self.anywhere(),
        }
    }

    fn anywhere(&self) -> String {
        match self {
            Self::NotFound(_) => format!("{self}; use the reference that `witgate push FILE oci://…` prints"),
            Self::Unsigned { .. } => format!("{self}; sign it with `cosign sign`"),
            Self::Unread(_) => format!("{self}; delete from the repository those that are damaged or not needed"),
            Self::TooLarge(_) => format!("{self}; make it smaller, or have the limit raised"),
            _ => self.to_string(),
        }
    }
}

/// Without the URL, which may hold a signed query.
impl From<reqwest::Error> for OciError {
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let tls = causes(&error).find_map(|cause| cause.downcast_ref::<rustls::Error>());
        match quoted(&describe(&error)) {
            _ if matches!(tls, Some(rustls::Error::InvalidMessage(_))) => Self::NoTls,
            cause if tls.is_some() => Self::Tls(cause),
            _ if error.is_timeout() => Self::Unavailable("the registry does not answer".to_owned()),
            cause => Self::Unavailable(format!("the registry cannot be reached: {cause}")),
        }
    }
}

/// A registry's words, fit for a status or a terminal.
pub(super) fn quoted(text: &str) -> String {
    const CHARACTERS: usize = 200;
    text.chars().take(CHARACTERS).map(|character| if character.is_control() { ' ' } else { character }).collect()
}
