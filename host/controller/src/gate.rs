//! Keeps Pods from posing as the API server.
//!
//! An API server shows a webhook no credentials unless its administrator configures them, which managed clusters do not
//! allow. So each entry's path starts with a password that only readers of the webhook configurations know.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::RwLock;
use sha2::{Digest, Sha256};

const BYTES: usize = 16;
/// How long an API server may go on using a password that has been replaced.
const GRACE: Duration = Duration::from_secs(10);
/// Replicas ask each other here, and pass on the proof that the user gave.
const OPEN: &str = "/decisions/replica";

/// Every replica derives the same one, and it changes with the certificate.
pub(crate) fn password_of(private_key: &[u8]) -> String {
    hex::encode(&Sha256::new().chain_update("witgate webhook path").chain_update(private_key).finalize()[..BYTES])
}

/// A path's password, and the route that follows it.
pub(crate) fn split(path: &str) -> Option<(&str, &str)> {
    let (password, route) = path.strip_prefix('/')?.split_at_checked(2 * BYTES)?;
    (password.bytes().all(|byte| byte.is_ascii_hexdigit()) && route.starts_with('/')).then_some((password, route))
}

/// The passwords that work, each with its end once it has been replaced.
#[derive(Default)]
pub(crate) struct Gate(RwLock<HashMap<String, Option<Instant>>>);

impl Gate {
    pub(crate) fn accept<'a>(&self, current: impl IntoIterator<Item = &'a str>, now: Instant) {
        let mut passwords = self.0.write();
        passwords.retain(|_, end| *end.get_or_insert(now + GRACE) > now);
        passwords.extend(current.into_iter().map(|password| (password.to_owned(), None)));
    }

    /// The route that `path` may take.
    pub(crate) fn route<'a>(&self, path: &'a str, now: Instant) -> Option<&'a str> {
        if path == OPEN {
            return Some(path);
        }
        let (password, route) = split(path)?;
        self.0.read().get(password)?.is_none_or(|end| now < end).then_some(route)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_current_or_just_replaced_password_opens_a_route() {
        let (gate, now) = (Gate::default(), Instant::now());
        let [old, new, other] = [b"old", b"new", b"odd"].map(|key| password_of(key));
        let opens = |password: &str, now| gate.route(&format!("/{password}/guard"), now) == Some("/guard");
        gate.accept([old.as_str()], now);
        gate.accept([new.as_str()], now);
        gate.accept([new.as_str()], now + GRACE / 2);
        assert!(opens(&old, now) && opens(&new, now + 9 * GRACE));
        assert!(!opens(&old, now + GRACE) && !opens(&other, now));
        for path in ["", "/", "/guard", "/decisions", "//guard", &format!("/{new}"), &format!("/{}", "é".repeat(40))] {
            assert_eq!(gate.route(path, now), None, "{path}");
        }
    }
}
