//! The password that webhook paths start with.
//!
//! A password is a serial number and that number's signature, made with a key that only the replicas have. So a replica
//! knows a new password for what it is before its watch has shown it, and no password gives away another.

use std::{
    collections::HashMap,
    fmt,
    time::{Duration, SystemTime},
};

use hmac::{Hmac, Mac};
use parking_lot::RwLock;
use sha2::Sha256;
use tokio::{sync::watch, time::Instant};

use crate::publish;

const SERIAL_BYTES: usize = 4;
const BYTES: usize = 16;
/// How long an API server may go on using a password that has been replaced.
const GRACE: Duration = Duration::from_secs(10);
/// While calls keep failing, each new password is printed too, and each replacement costs the API servers their
/// connections. So the pause after a replacement doubles, until one has lasted `RESET_AFTER` beyond its pause.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const RESET_AFTER: Duration = Duration::from_secs(60);

/// Every replica derives the same one from the certificate and its private key.
#[derive(Clone)]
pub(crate) struct PasswordKey(Hmac<Sha256>);

impl PasswordKey {
    pub(crate) fn new(private_key: &[u8], certificate: &[u8]) -> Self {
        let mac = Hmac::new_from_slice(private_key).expect("HMAC takes a key of any length");
        Self(Mac::chain_update(mac, "witgate webhook path").chain_update(certificate))
    }

    fn password(&self, serial: u32) -> String {
        let serial = serial.to_be_bytes();
        let signature = self.0.clone().chain_update(serial).finalize().into_bytes();
        hex::encode([&serial[..], &signature[..BYTES - SERIAL_BYTES]].concat())
    }

    /// None unless `password` was made with this key.
    fn serial_of(&self, password: &str) -> Option<u32> {
        let bytes: [u8; BYTES] = hex::FromHex::from_hex(password).ok()?;
        let (serial, signature) = bytes.split_first_chunk::<SERIAL_BYTES>()?;
        self.0.clone().chain_update(serial).verify_truncated_left(signature).ok()?;
        Some(u32::from_be_bytes(*serial))
    }
}

impl fmt::Debug for PasswordKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PasswordKey").finish_non_exhaustive()
    }
}

/// A path's password, and the route that follows it.
pub(crate) fn split(path: &str) -> Option<(&str, &str)> {
    let (password, route) = path.strip_prefix('/')?.split_at_checked(2 * BYTES)?;
    (password.bytes().all(|byte| byte.is_ascii_hexdigit()) && route.starts_with('/')).then_some((password, route))
}

/// The serial number of a password, which names it and is no secret.
fn name_of(password: &str) -> &str {
    password.get(..2 * SERIAL_BYTES).unwrap_or_default()
}

/// Which passwords work, and whether the current one may have been printed.
#[derive(Default)]
pub(crate) struct Passwords {
    known: RwLock<KnownPasswords>,
    /// The name of the current password, if someone else may know it.
    exposed: watch::Sender<Option<String>>,
}

#[derive(Default)]
struct KnownPasswords {
    key: Option<PasswordKey>,
    /// The passwords in the webhook configurations. One that has just left them has the time at which it stops working.
    stored: HashMap<String, Option<Instant>>,
    /// The newest password in the configurations.
    current: Option<String>,
    /// The highest serial number that has been stored. A higher one is yet to come.
    highest: u32,
    /// When the configurations were last seen without a password.
    last_unset: Option<Instant>,
}

impl Passwords {
    pub(crate) fn accept<'a>(&self, key: &PasswordKey, stored: impl IntoIterator<Item = &'a str>, now: Instant) {
        let stored: Vec<_> = stored.into_iter().collect();
        let current = stored.iter().copied().max_by_key(|password| key.serial_of(password));
        let mut known = self.known.write();
        known.stored.retain(|_, end| *end.get_or_insert(now + GRACE) > now);
        known.stored.extend(stored.iter().map(|password| ((*password).to_owned(), None)));
        known.highest = known.highest.max(current.and_then(|password| key.serial_of(password)).unwrap_or_default());
        known.key = Some(key.clone());
        known.current = current.map(str::to_owned);
        if current.is_none() {
            known.last_unset = Some(now);
        }
        self.exposed.send_if_modified(|exposed| exposed.take_if(|name| current.map(name_of) != Some(name)).is_some());
    }

    /// The route that `path` may take.
    pub(super) fn route<'a>(&self, path: &'a str, now: Instant) -> Option<&'a str> {
        let (password, route) = split(path)?;
        let known = self.known.read();
        let works = match known.stored.get(password) {
            Some(end) => end.is_none_or(|end| now < end),
            None => known.key.as_ref()?.serial_of(password)? > known.highest,
        };
        works.then_some(route)
    }

    fn current(&self) -> Option<String> {
        self.known.read().current.clone()
    }

    /// Whether the configurations had no password less than `time` ago, as in a new installation.
    pub(super) fn was_unset_within(&self, time: Duration) -> bool {
        self.known.read().last_unset.is_some_and(|unset| unset.elapsed() < time)
    }

    /// Holds the name of the current password while that should be replaced.
    pub(crate) fn exposed(&self) -> watch::Receiver<Option<String>> {
        self.exposed.subscribe()
    }

    pub(crate) fn expose_current(&self, cause: &str) {
        if let Some(current) = self.current() {
            self.expose(name_of(&current), cause);
        }
    }

    pub(super) fn expose_path(&self, path: &str, cause: &str) {
        if let Some((password, _)) = split(path) {
            self.expose(name_of(password), cause);
        }
    }

    /// A password that has been replaced already is passed over, so one failure leads to one replacement.
    pub(super) fn expose(&self, name: &str, cause: &str) {
        let known = self.known.read();
        if known.current.as_deref().map(name_of) == Some(name) && publish(&self.exposed, Some(name.to_owned())) {
            tracing::info!(cause, "the webhooks' password may be known, and will be replaced");
        }
    }
}

/// Which password the lease holder puts into the webhook configurations.
#[derive(Default)]
pub(crate) struct Rotation {
    /// The last password that this replica made while it has held the lease.
    issued: Option<String>,
    /// When the pause after the last replacement ends, and its length.
    pause: Option<(Instant, Duration)>,
}

impl Rotation {
    pub(crate) fn end_of_pause(&self) -> Option<Instant> {
        self.pause.map(|(end, _)| end)
    }

    /// Gives the password that the entries' paths should start with, which is empty until that is known. `all_take_new`
    /// says that every running replica would take a new password made with `key`.
    pub(crate) fn advance(
        &mut self,
        passwords: &Passwords,
        key: &PasswordKey,
        leading: bool,
        all_take_new: bool,
        now: Instant,
    ) -> String {
        let current = passwords.current();
        let stored_serial = current.as_deref().and_then(|password| key.serial_of(password));
        self.issued
            .take_if(|issued| !leading || key.serial_of(issued).is_none_or(|serial| Some(serial) < stored_serial));
        let is_being_written = self.issued.is_some() && self.issued != current;
        // A password of another key may be from release 0.1.0, which did not replace an exposed one.
        let is_due = stored_serial.is_none() || passwords.exposed().borrow().is_some();
        let may_replace = all_take_new && self.end_of_pause().is_none_or(|end| end <= now);
        if leading && !is_being_written && (current.is_none() || (is_due && may_replace)) {
            self.issued = Some(key.password(next_serial(passwords.known.read().highest)));
            if current.is_some() {
                tracing::info!("replacing the webhooks' password");
                let length = match self.pause {
                    Some((end, length)) if now < end + RESET_AFTER => (2 * length).min(LONGEST_PAUSE),
                    _ => SHORTEST_PAUSE,
                };
                self.pause = Some((now + length, length));
            }
        }
        self.issued.clone().or(current).unwrap_or_default()
    }
}

/// The time serves as the serial number, so that configurations which are created anew get no earlier password again.
fn next_serial(highest: u32) -> u32 {
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    u32::try_from(seconds).unwrap_or_default().max(highest.saturating_add(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_current_a_coming_or_a_just_replaced_password_opens_a_route() {
        let (passwords, now) = (Passwords::default(), Instant::now());
        let (key, other_key) = (PasswordKey::new(b"key", b"one"), PasswordKey::new(b"key", b"two"));
        let [older, old, new, coming] = [1, 2, 3, 9].map(|serial| key.password(serial));
        let opens = |password: &str, now| passwords.route(&format!("/{password}/guard"), now) == Some("/guard");
        assert!(!opens(&old, now));
        passwords.accept(&key, [old.as_str()], now);
        assert!(opens(&new, now) && !opens(&older, now));
        passwords.accept(&key, [new.as_str()], now);
        passwords.accept(&key, [new.as_str()], now + GRACE / 2);
        assert!(opens(&old, now) && opens(&new, now + 9 * GRACE) && opens(&coming, now));
        assert!(!opens(&old, now + GRACE) && !opens(&other_key.password(9), now));
        assert!(!opens(&format!("{}{}", name_of(&coming), &new[2 * SERIAL_BYTES..]), now));

        passwords.accept(&key, [], now + GRACE);
        assert!(!opens(&old, now + GRACE), "wiping the paths revives no password");
        for path in ["", "/", "/guard", "/decisions", "//guard", &format!("/{new}"), &format!("/{}", "é".repeat(40))] {
            assert_eq!(passwords.route(path, now), None, "{path}");
        }
    }

    #[test]
    fn a_failure_counts_only_against_the_current_password() {
        let (passwords, key, now) = (Passwords::default(), PasswordKey::new(b"key", b""), Instant::now());
        let [old, new] = [1, 2].map(|serial| key.password(serial));
        passwords.accept(&key, [old.as_str()], now);
        passwords.expose_path(&format!("/{old}/guard"), "");
        assert!(passwords.exposed().borrow().is_some());
        passwords.accept(&key, [new.as_str(), old.as_str()], now);
        passwords.expose_path(&format!("/{old}/guard"), "");
        assert_eq!((passwords.current(), passwords.exposed().borrow().clone()), (Some(new), None));
    }

    struct Leader {
        rotation: Rotation,
        passwords: Passwords,
        key: PasswordKey,
        all_take_new: bool,
    }

    impl Leader {
        fn new(stored: Option<&str>) -> Self {
            let (passwords, key) = (Passwords::default(), PasswordKey::new(b"key", b""));
            passwords.accept(&key, stored, Instant::now());
            Self { rotation: Rotation::default(), passwords, key, all_take_new: true }
        }

        /// Stores what is wanted, and says whether that is a new password.
        fn step(&mut self, now: Instant) -> bool {
            let before = self.passwords.current();
            let mut advance = |now| self.rotation.advance(&self.passwords, &self.key, true, self.all_take_new, now);
            let wanted = advance(now);
            let again = advance(now + LONGEST_PAUSE * u32::from(before.is_none()));
            assert_eq!(again, wanted, "one is made while another is being written");
            self.passwords.accept(&self.key, [wanted.as_str()], now);
            before != Some(wanted)
        }
    }

    #[test]
    fn failures_without_end_lead_to_few_replacements_and_the_last_one_is_not_left_out() {
        let (mut leader, start) = (Leader::new(None), Instant::now());
        let at = |second: u64| start + Duration::from_secs(second);
        assert!(leader.step(start) && !leader.step(start));
        let mut replaced = Vec::new();
        for second in 0..2000 {
            if second < 1000 {
                leader.passwords.expose_current("");
            }
            if leader.step(at(second)) {
                replaced.push(second);
            }
        }
        assert_eq!(replaced, [0, 5, 15, 35, 75, 155, 315, 615, 915, 1215]);
        leader.passwords.expose_current("");
        assert!(leader.step(at(2000)));
        assert_eq!(leader.rotation.end_of_pause(), Some(at(2005)));
    }

    #[test]
    fn a_password_of_another_key_is_replaced_once_every_replica_would_take_the_new_one() {
        let mut leader = Leader::new(Some(&"0".repeat(32)));
        leader.all_take_new = false;
        assert!(!leader.step(Instant::now()));
        leader.all_take_new = true;
        assert!(leader.step(Instant::now()) && !leader.step(Instant::now() + LONGEST_PAUSE));
    }
}
