//! Why a request got no answer, and what to do about it.

use std::{error::Error, io};

use rustls::{AlertDescription as Alert, CertificateError as Certificate};

use super::dial::ProxyFailure;

/// What libraries wrap a cause in. It tells a user nothing.
const WRAPPERS: [&str; 7] = [
    "ServiceError",
    "HyperError",
    "client error (Connect)",
    "client error (SendRequest)",
    "error sending request",
    "tcp connect error",
    "connection error",
];

/// The fixes that depend on where a server's settings are.
#[derive(Clone, Copy)]
pub struct Advice {
    pub address: &'static str,
    pub authority: &'static str,
    pub name: &'static str,
    pub client_certificate: &'static str,
}

impl Advice {
    /// The causes of `error`, and then the fix.
    pub fn explain(&self, error: &(dyn Error + 'static)) -> String {
        let of_proxy = causes(error).find_map(|cause| cause.downcast_ref::<ProxyFailure>());
        let fix = match (of_proxy, causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>())) {
            (Some(failure), Some(rustls::Error::InvalidCertificate(Certificate::UnknownIssuer))) => {
                &format!("name the proxy's authority in SSL_CERT_FILE, {}", failure.advice)
            }
            (Some(failure), _) => &failure.advice,
            (_, Some(error)) => self.for_tls(error),
            _ => self.address,
        };
        format!("{}; {fix}", describe(error))
    }

    fn for_tls(&self, error: &rustls::Error) -> &'static str {
        use rustls::Error::{AlertReceived, InvalidCertificate};
        match error {
            InvalidCertificate(Certificate::NotValidForName | Certificate::NotValidForNameContext { .. }) => self.name,
            InvalidCertificate(
                Certificate::Expired
                | Certificate::ExpiredContext { .. }
                | Certificate::NotValidYet
                | Certificate::NotValidYetContext { .. },
            ) => "renew the server's certificate, or correct this machine's clock",
            InvalidCertificate(_) => self.authority,
            AlertReceived(
                Alert::CertificateRequired
                | Alert::BadCertificate
                | Alert::UnknownCA
                | Alert::CertificateExpired
                | Alert::CertificateUnknown
                | Alert::UnsupportedCertificate
                | Alert::DecryptError,
            ) => self.client_certificate,
            _ => self.address,
        }
    }
}

/// `error` and all below it. The `source` of an `io::Error` would pass over the error that it wraps.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref().and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped as &dyn Error),
        None => error.source(),
    })
}

/// Each of the [`causes`] once, though some errors repeat their source in their own message.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let messages: Vec<_> = causes(error).map(ToString::to_string).collect();
    let parts = messages.iter().enumerate().filter_map(|(index, message)| {
        let Some(next) = messages.get(index + 1) else { return Some(message.as_str()) };
        let part = message.strip_suffix(next).unwrap_or(message).trim_end_matches([':', ' ']);
        (!part.is_empty() && !WRAPPERS.contains(&part)).then_some(part)
    });
    parts.collect::<Vec<_>>().join(": ")
}
