//! The one gate between a guest's queries and the world.

use std::sync::Arc;

use futures::{StreamExt, future::OptionFuture, stream};
use tokio::sync::Semaphore;
use witgate_api::model::Owner;
use witgate_limits::{Limit, Limits};
use witgate_sandbox::{Answer, Query};

use crate::{
    Failure, Lookup, World, external,
    guest::Guest,
    holdings::{Hold, Holdings},
};

/// Of one guest's queries, this many are fetched at a time.
const CONCURRENCY: usize = 8;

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
    /// Each lookup takes one of its permits.
    pub(crate) gate: Option<Arc<Semaphore>>,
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
            let _permit = OptionFuture::from(self.gate.as_deref().map(Semaphore::acquire)).await;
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
        let Query { api_version, kind, namespace, name, label_selector } = query.clone();
        let mut lookup = Lookup { api_version, kind, namespace, name, label_selector };
        let owner = &self.guest.principal.owner;
        if lookup.is_external() {
            self.check_declared(&lookup).and(external::check(&lookup, owner)).map_err(Failure::Query)?;
            return Ok(Lookup { namespace: None, ..lookup });
        }
        lookup.check_names().and(self.check_declared(&lookup)).map_err(Failure::Query)?;
        let tenant = if let Owner::Tenant(own) = owner { Some(own.as_str()) } else { None };
        match self.world.is_namespaced(&lookup.api_version, &lookup.kind).await {
            Ok(true) => lookup.place(tenant, self.home).map_err(Failure::Query)?,
            Ok(false) => lookup.namespace = None,
            Err(cause) => {
                return Err(Failure::Lookup { lookup: Box::new(Lookup { namespace: None, ..lookup }), cause });
            }
        }
        Ok(lookup)
    }

    fn check_declared(&self, lookup: &Lookup) -> Result<(), String> {
        let Some(description) = self.guest.description() else { return Ok(()) };
        lookup.check_declared(description.reads.iter().map(|read| (read.group.as_str(), read.kind.as_str())))
    }
}
