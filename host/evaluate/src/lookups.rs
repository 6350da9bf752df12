//! The one gate between a guest's queries and the world.

use futures::{StreamExt, stream};
use witgate_api::model::Owner;
use witgate_limits::{Limit, Limits};
use witgate_sandbox::{Answer, GroupKind, Query};

use crate::{
    Failure, Lookup, World, external,
    guest::Guest,
    holdings::{Hold, Holdings},
    names::{self, quoted},
};

/// Of one guest's queries, this many are fetched at a time.
const CONCURRENCY: usize = 8;
const LONGEST_SELECTOR: usize = 4096;

/// All that one guest has asked on one input.
#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) answers: Vec<Answer>,
    /// Those that failed too, since their outcome may change.
    pub(crate) lookups: Vec<Lookup>,
    pub(crate) hold: Hold,
    rounds: usize,
    bytes: usize,
}

pub(crate) struct Reader<'a> {
    pub(crate) guest: &'a Guest,
    /// The namespace of the request or the subject.
    pub(crate) home: Option<&'a str>,
    pub(crate) world: &'a dyn World,
    pub(crate) limits: &'a Limits,
    pub(crate) holdings: Option<&'a Holdings>,
}

impl Reader<'_> {
    pub(crate) async fn answer(&self, queries: Vec<Query>, ledger: &mut Ledger) -> Result<(), Failure> {
        ledger.rounds += 1;
        if ledger.rounds > self.limits.lookup_rounds {
            return Err(self.limits.breach(Limit::LookupRounds).into());
        }
        let mut fresh: Vec<(Query, Lookup)> = Vec::new();
        for query in queries {
            let mut asked = ledger.answers.iter().map(|answer| &answer.query).chain(fresh.iter().map(|(own, _)| own));
            if asked.any(|earlier| *earlier == query) {
                continue;
            }
            if ledger.answers.len() + fresh.len() >= self.limits.lookups {
                return Err(self.limits.breach(Limit::Lookups).into());
            }
            let lookup = self.settle(&query).await?;
            ledger.lookups.push(lookup.clone());
            fresh.push((query, lookup));
        }
        let fetch = |(query, lookup): (Query, Lookup)| async move {
            match self.world.lookup(&self.guest.principal, &lookup).await {
                Ok(objects) => Ok(Answer { query, objects }),
                Err(cause) => Err(Failure::Lookup { lookup: Box::new(lookup), cause }),
            }
        };
        let mut answers = stream::iter(fresh).map(fetch).buffered(CONCURRENCY);
        while let Some(answer) = answers.next().await {
            let answer = answer?;
            let bytes = answer.objects.iter().map(String::len).sum::<usize>();
            ledger.bytes += bytes;
            if ledger.bytes > self.limits.lookup_size.0 {
                return Err(self.limits.breach(Limit::LookupSize).into());
            }
            if let Some(holdings) = self.holdings {
                holdings.add(&self.guest.principal.owner, &mut ledger.hold, bytes)?;
            }
            ledger.answers.push(answer);
        }
        Ok(())
    }

    async fn settle(&self, query: &Query) -> Result<Lookup, Failure> {
        if let Some(lookup) = external::settle(query, &self.guest.principal.owner) {
            return self.check_declared(query).and(lookup).map_err(Failure::Query);
        }
        self.check(query).map_err(Failure::Query)?;
        let Query { api_version, kind, namespace, name, label_selector } = query.clone();
        let mut lookup = Lookup { api_version, kind, namespace: None, name, label_selector };
        match self.world.is_namespaced(&lookup.api_version, &lookup.kind).await {
            Ok(true) => lookup.namespace = self.namespace(namespace, &lookup).map_err(Failure::Query)?,
            Ok(false) => {}
            Err(cause) => return Err(Failure::Lookup { lookup: Box::new(lookup), cause }),
        }
        Ok(lookup)
    }

    fn check(&self, query: &Query) -> Result<(), String> {
        let Query { api_version, kind, namespace, name, label_selector } = query;
        let valid = |text: Option<&String>, is_valid: fn(&str) -> bool, what| match text {
            Some(text) if !is_valid(text) => Err(format!("{} is not {what}", quoted(text))),
            _ => Ok(()),
        };
        valid(Some(api_version), names::is_api_version, "an apiVersion")?;
        valid(Some(kind), names::is_kind, "a kind")?;
        valid(namespace.as_ref(), |name| name.is_empty() || names::is_namespace(name), "a namespace")?;
        valid(name.as_ref(), names::is_object_name, "an object's name")?;
        valid(label_selector.as_ref(), |text| text.len() <= LONGEST_SELECTOR, "a label selector")?;
        if name.is_some() && label_selector.is_some() {
            return Err("a name and a label selector do not go together".to_owned());
        }
        self.check_declared(query)
    }

    fn check_declared(&self, Query { api_version, kind, .. }: &Query) -> Result<(), String> {
        let is_declared = |read: &GroupKind| {
            [names::group_of(api_version), "*"].contains(&read.group.as_str()) && [kind, "*"].contains(&&*read.kind)
        };
        match self.guest.description() {
            Some(description) if !description.reads.iter().any(is_declared) => {
                Err(format!("{kind} of {api_version} is not among the `reads` that the module describes"))
            }
            _ => Ok(()),
        }
    }

    fn namespace(&self, given: Option<String>, lookup: &Lookup) -> Result<Option<String>, String> {
        match (&self.guest.principal.owner, given.filter(|name| !name.is_empty())) {
            (Owner::Tenant(own), Some(other)) if other != *own => {
                Err(format!("it may read only its own namespace {own}, not {other}"))
            }
            (Owner::Tenant(own), _) => Ok(Some(own.clone())),
            (Owner::Cluster, None) if lookup.name.is_some() => {
                self.home.map(|home| Some(home.to_owned())).ok_or_else(|| format!("{lookup} needs a namespace"))
            }
            (Owner::Cluster, given) => Ok(given),
        }
    }
}
