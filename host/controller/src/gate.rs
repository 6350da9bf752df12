//! Keeps Pods from posing as the API server.
//!
//! An API server shows a webhook no credentials unless its administrator configures them, which managed clusters do not
//! allow. So each entry's path starts with a password that only readers of the webhook configurations know.
//! The API server prints the path when it cannot reach a webhook, so the password changes every hour.

use std::{
    collections::HashMap,
    fmt,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::RwLock;
use sha2::{Digest, Sha256};

const BYTES: usize = 16;
const PERIOD: Duration = Duration::from_secs(3600);
/// How far replicas' clocks may differ.
const SKEW: Duration = Duration::from_secs(300);
/// How long an API server may go on using a password that has been replaced.
const GRACE: Duration = Duration::from_secs(10);
/// Replicas ask each other here, and pass on the proof that the user gave.
const OPEN: &str = "/decisions/replica";

/// Every replica derives the same ones from the certificate, so it knows the next before the API server does.
pub(crate) struct Passwords {
    keyed: Sha256,
    start: SystemTime,
}

impl Passwords {
    /// `start` is the certificate's.
    pub(crate) fn new(private_key: &[u8], start: SystemTime) -> Self {
        Self { keyed: Sha256::new().chain_update("witgate webhook path").chain_update(private_key), start }
    }

    pub(crate) fn at(&self, time: SystemTime) -> String {
        let period = time.duration_since(self.start).unwrap_or_default().as_secs() / PERIOD.as_secs();
        hex::encode(&self.keyed.clone().chain_update(period.to_le_bytes()).finalize()[..BYTES])
    }

    /// Those that the lease holder may write, by a clock of its own.
    pub(crate) fn around(&self, time: SystemTime) -> [String; 2] {
        [time - SKEW, time + SKEW].map(|time| self.at(time))
    }
}

impl fmt::Debug for Passwords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Passwords").finish_non_exhaustive()
    }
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
    fn a_password_is_accepted_before_it_is_used_and_lapses_after_its_hour() {
        let start = SystemTime::now();
        let (passwords, minute) = (Passwords::new(b"key", start), |count| start + Duration::from_mins(count));
        let second = passwords.at(minute(60));
        assert_eq!(passwords.at(minute(119)), second);
        let accepted = [50, 57, 90, 123, 126].map(|count| passwords.around(minute(count)).contains(&second));
        assert_eq!(accepted, [false, true, true, true, false]);
    }

    #[test]
    fn only_a_current_or_just_replaced_password_opens_a_route() {
        let (gate, now) = (Gate::default(), Instant::now());
        let [old, new, other] =
            [b"old", b"new", b"odd"].map(|key| Passwords::new(key, SystemTime::UNIX_EPOCH).at(SystemTime::UNIX_EPOCH));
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
