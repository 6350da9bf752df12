//! What a Pod and its containers ask for, counted as the scheduler counts it.

use std::{collections::BTreeMap, fmt};

use witgate_sdk::{Quantity, prelude::*};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Request,
    Limit,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::Request { "request" } else { "limit" })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Pod {
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    resources: Option<Resources>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    #[serde(default)]
    name: String,
    resources: Option<Resources>,
    restart_policy: Option<String>,
}

#[derive(Deserialize)]
struct Resources {
    requests: Option<BTreeMap<String, Quantity>>,
    limits: Option<BTreeMap<String, Quantity>>,
}

impl Resources {
    fn written(&self, side: Side, resource: &str) -> Option<Quantity> {
        let amounts = if side == Side::Request { &self.requests } else { &self.limits };
        amounts.as_ref()?.get(resource).copied()
    }
}

/// A request of zero reserves nothing, and a limit of zero limits nothing.
fn effective(amount: Option<Quantity>) -> Option<Quantity> {
    amount.filter(|amount| *amount > Quantity::ZERO)
}

impl Container {
    /// A request that is left out is given the limit, though not yet in a template.
    fn amount(&self, side: Side, resource: &str) -> Option<Quantity> {
        let resources = self.resources.as_ref()?;
        effective(resources.written(side, resource).or_else(|| resources.written(Side::Limit, resource)))
    }
}

impl Pod {
    /// Each container's amount. A container that sets none shares the Pod's amount, if the Pod sets resources.
    pub(crate) fn amounts(&self, side: Side, resource: &str) -> impl Iterator<Item = (&str, Option<Quantity>)> {
        let is_shared = self.pod_level(side, resource).or(self.pod_level(Side::Limit, resource)).is_some();
        let shared = if is_shared { self.total(side, resource) } else { None };
        self.all().map(move |container| (container.name.as_str(), container.amount(side, resource).or(shared)))
    }

    /// `None` if nothing is requested, or if some container has no limit.
    pub(crate) fn total(&self, side: Side, resource: &str) -> Option<Quantity> {
        let is_unlimited =
            || side == Side::Limit && self.all().any(|container| container.amount(side, resource).is_none());
        let of_containers = || effective(Some(self.peak(side, resource))).filter(|_| !is_unlimited());
        effective(
            self.pod_level(side, resource).or_else(of_containers).or_else(|| self.pod_level(Side::Limit, resource)),
        )
    }

    /// Init containers run one at a time, beside the sidecars that have started before them.
    fn peak(&self, side: Side, resource: &str) -> Quantity {
        let amount = |container: &Container| container.amount(side, resource).unwrap_or_default();
        let mut sidecars = Quantity::ZERO;
        let mut peak = Quantity::ZERO;
        for container in self.init_containers.iter().flatten() {
            if container.restart_policy.as_deref() == Some("Always") {
                sidecars = sidecars + amount(container);
            } else {
                peak = peak.max(sidecars + amount(container));
            }
        }
        peak.max(sidecars + self.containers.iter().flatten().map(amount).sum())
    }

    fn pod_level(&self, side: Side, resource: &str) -> Option<Quantity> {
        self.resources.as_ref()?.written(side, resource)
    }

    fn all(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers).flatten()
    }
}
