//! Lanes, and the options of one evaluation.

use std::time::{Instant, SystemTime};

use witgate_api::model::Point;
use witgate_limits::Limits;

use crate::{LoadedPolicy, schedule::Work};

/// The policies behind one webhook entry. They share an owner class and what happens when witgate is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lane {
    pub tenant: bool,
    /// Holds the policies that deny, in any namespace and at any time. The other lanes hold those that never do.
    pub fail_closed: bool,
}

impl Lane {
    /// Tenants come first, so that the cluster's mutators have the last word.
    pub const ALL: [Self; 4] = [
        Self { tenant: true, fail_closed: true },
        Self { tenant: true, fail_closed: false },
        Self { tenant: false, fail_closed: true },
        Self { tenant: false, fail_closed: false },
    ];

    /// What follows `/validate/` or `/mutate/`.
    pub fn path(self) -> &'static str {
        match (self.tenant, self.fail_closed) {
            (true, true) => "tenant-deny",
            (true, false) => "tenant-warn",
            (false, true) => "cluster-deny",
            (false, false) => "cluster-warn",
        }
    }
}

/// Which policies one evaluation asks, and how much time it has.
#[derive(Clone, Copy, Debug)]
pub struct EvalOptions {
    pub point: Point,
    /// None takes all policies.
    pub lane: Option<Lane>,
    /// Whether it also takes the policies of the lane's owners that have another action.
    pub any_action: bool,
    pub started: Instant,
    pub deadline: Instant,
    /// What guests read as the time, and what waivers expire by.
    pub now: SystemTime,
}

impl EvalOptions {
    /// All policies, starting now.
    pub fn new(point: Point, limits: &Limits) -> Self {
        let started = Instant::now();
        let deadline = started + limits.request_time;
        Self { point, lane: None, any_action: false, started, deadline, now: SystemTime::now() }
    }

    /// The same options with only the first part of the time.
    pub(crate) fn share(self, part: f32) -> Self {
        Self { deadline: self.started + self.deadline.saturating_duration_since(self.started).mul_f32(part), ..self }
    }

    /// When the policies that cannot deny are given up, so that they never take the time of those that can.
    pub(crate) fn advisory_deadline(self) -> Instant {
        if self.point == Point::Audit { self.deadline } else { self.share(0.5).deadline }
    }

    /// The kind of turn that a policy waits for, and its deadline.
    pub(crate) fn schedule(self, is_advisory: bool) -> (Work, Instant) {
        let work = match self.point {
            Point::Admission if is_advisory => Work::Advisory,
            Point::Admission => Work::Admission,
            Point::Audit | Point::Test => Work::Background,
        };
        (work, if is_advisory { self.advisory_deadline() } else { self.deadline })
    }

    pub(crate) fn asks(&self, policy: &LoadedPolicy) -> bool {
        let is_asked = |lane: Lane, asked: Lane| lane == asked || self.any_action && lane.tenant == asked.tenant;
        policy.lane(self.point).is_some_and(|lane| self.lane.is_none_or(|asked| is_asked(lane, asked)))
    }
}
