use std::time::Duration;

use tokio::time::Instant;

const SHORTEST: Duration = Duration::from_millis(250);
/// A pause is the time that the attempts have been failing, divided by this.
const DIVISOR: u32 = 16;

/// The pauses between attempts at something that must work again soon after the API server does.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    longest: Duration,
    failing_since: Option<Instant>,
}

/// Never pauses for more than a second.
impl Default for Backoff {
    fn default() -> Self {
        Self::up_to(Duration::from_secs(1))
    }
}

impl Backoff {
    pub(crate) fn up_to(longest: Duration) -> Self {
        Self { longest, failing_since: None }
    }

    /// Whether there has been a failure since the last [`Self::reset`], so that it need not be logged again.
    pub fn is_failing(&self) -> bool {
        self.failing_since.is_some()
    }

    pub fn reset(&mut self) {
        self.failing_since = None;
    }

    /// The pause after a failure. It is jittered, so that replicas and watches do not all come back at once.
    pub fn pause(&mut self) -> Duration {
        let failing_for = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        (failing_for / DIVISOR).clamp(SHORTEST, self.longest).mul_f64(rand::random_range(0.5..=1.0))
    }
}
