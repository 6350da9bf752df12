//! The password that webhook paths start with.

use std::{
    collections::HashMap,
    fmt,
    time::{Duration, Instant},
};

use parking_lot::RwLock;
use sha2::{Digest, Sha256};

const BYTES: usize = 16;
/// How long an API server may go on using a password that has been replaced.
const GRACE: Duration = Duration::from_secs(10);

/// Every replica derives the same one from the certificate, so it knows the next before the API server does.
pub(crate) struct Password(pub(crate) String);

impl Password {
    pub(crate) fn new(private_key: &[u8]) -> Self {
        let digest = Sha256::new().chain_update("witgate webhook path").chain_update(private_key).finalize();
        Self(hex::encode(&digest[..BYTES]))
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Password").finish_non_exhaustive()
    }
}

/// A path's password, and the route that follows it.
pub(crate) fn split(path: &str) -> Option<(&str, &str)> {
    let (password, route) = path.strip_prefix('/')?.split_at_checked(2 * BYTES)?;
    (password.bytes().all(|byte| byte.is_ascii_hexdigit()) && route.starts_with('/')).then_some((password, route))
}

/// Those that work, each with its end once it has been replaced.
#[derive(Default)]
pub(crate) struct Passwords(RwLock<HashMap<String, Option<Instant>>>);

impl Passwords {
    pub(crate) fn accept<'a>(&self, current: impl IntoIterator<Item = &'a str>, now: Instant) {
        let mut passwords = self.0.write();
        passwords.retain(|_, end| *end.get_or_insert(now + GRACE) > now);
        passwords.extend(current.into_iter().map(|password| (password.to_owned(), None)));
    }

    /// The route that `path` may take.
    pub(super) fn route<'a>(&self, path: &'a str, now: Instant) -> Option<&'a str> {
        let (password, route) = split(path)?;
        self.0.read().get(password)?.is_none_or(|end| now < end).then_some(route)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_current_or_just_replaced_password_opens_a_route() {
        let (passwords, now) = (Passwords::default(), Instant::now());
        let [old, new, other] = [b"old", b"new", b"odd"].map(|key| Password::new(key).0);
        let opens = |password: &str, now| passwords.route(&format!("/{password}/guard"), now) == Some("/guard");
        passwords.accept([old.as_str()], now);
        passwords.accept([new.as_str()], now);
        passwords.accept([new.as_str()], now + GRACE / 2);
        assert!(opens(&old, now) && opens(&new, now + 9 * GRACE));
        assert!(!opens(&old, now + GRACE) && !opens(&other, now));
        for path in ["", "/", "/guard", "/decisions", "//guard", &format!("/{new}"), &format!("/{}", "é".repeat(40))] {
            assert_eq!(passwords.route(path, now), None, "{path}");
        }
    }
}
