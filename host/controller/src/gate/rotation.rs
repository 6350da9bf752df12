//! Which password the lease holder puts into the webhook configurations.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::passwords::{PasswordKey, Passwords};

/// While calls keep failing, each new password is printed too, and each replacement costs the API servers their
/// connections. So the pause after a replacement doubles, until one has lasted `RESET_AFTER` beyond its pause.
const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const RESET_AFTER: Duration = Duration::from_secs(60);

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
            self.issued = Some(key.password(next_serial(passwords.highest_serial())));
            if current.is_some() {
                tracing::info!("replacing the webhooks' password");
                self.begin_pause(now);
            }
        }
        self.issued.clone().or(current).unwrap_or_default()
    }

    fn begin_pause(&mut self, now: Instant) {
        let length = match self.pause {
            Some((end, length)) if now < end + RESET_AFTER => (2 * length).min(LONGEST_PAUSE),
            _ => SHORTEST_PAUSE,
        };
        self.pause = Some((now + length, length));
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

    struct Leader {
        rotation: Rotation,
        passwords: Passwords,
        key: PasswordKey,
        all_take_new: bool,
    }

    impl Leader {
        fn new(stored: Option<&str>) -> Self {
            let (passwords, key) = (Passwords::default(), PasswordKey::new(b"key", b""));
            passwords.accept(&key, stored, Instant::now().into());
            Self { rotation: Rotation::default(), passwords, key, all_take_new: true }
        }

        /// Stores what is wanted, and says whether that is a new password.
        fn step(&mut self, now: Instant) -> bool {
            let before = self.passwords.current();
            let mut advance = |now| self.rotation.advance(&self.passwords, &self.key, true, self.all_take_new, now);
            let wanted = advance(now);
            let again = advance(now + LONGEST_PAUSE * u32::from(before.is_none()));
            assert_eq!(again, wanted, "one is made while another is being written");
            self.passwords.accept(&self.key, [wanted.as_str()], now.into());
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
