//! The only way from a guest's queries to the world.

use futures::{StreamExt, future::OptionFuture, stream};
use tokio::sync::Semaphore;
use witgate_api::model::Owner;
use witgate_sandbox::{Answer, Query};
use witgate_semantics::lookup::{self, LookupLoop, Reader};

use crate::{Evaluator, Failure, Lookup, guest::Guest, quota::Reservation, run::CallContext, schedule::Work};

/// Of one guest's queries, this many are fetched at a time.
const CONCURRENCY: usize = 8;

/// All that one guest has asked on one input.
#[derive(Default)]
pub(crate) struct LookupRecord {
    pub(crate) answers: Vec<Answer>,
    /// Includes the lookups that failed, since their result may change.
    pub(crate) lookups: Vec<Lookup>,
    pub(crate) reservation: Reservation,
    state: LookupLoop,
}

impl Evaluator {
    /// Answers one round of a guest's queries, and adds them to `record`.
    pub(crate) async fn answer(
        &self,
        queries: Vec<Query>,
        record: &mut LookupRecord,
        guest: &Guest,
        work: Work,
        CallContext { home, world, .. }: CallContext<'_>,
    ) -> Result<(), Failure> {
        let owner = &guest.principal.owner;
        let tenant = if let Owner::Tenant(namespace) = owner { Some(namespace.as_str()) } else { None };
        let reads =
            guest.description().map(|module| module.reads.iter().map(|read| (&*read.group, &*read.kind)).collect());
        let reader = Reader { tenant, home, reads, limits: self.limits() };
        record.state.start_round(self.limits())?;
        let mut accepted = Vec::new();
        for query in queries {
            let Query { api_version, kind, namespace, name, label_selector } = query.clone();
            let asked = lookup::Query { api_version, kind, namespace, name, label_selector };
            let Some(mut lookup) = record.state.accept(asked, &reader)? else { continue };
            if !lookup.is_external() {
                match world.is_namespaced(&lookup.api_version, &lookup.kind).await {
                    Ok(is_namespaced) => lookup.place(is_namespaced, &reader)?,
                    Err(cause) => return Err(Failure::of_lookup(&Lookup { namespace: None, ..lookup }, cause)),
                }
            }
            record.lookups.push(lookup.clone());
            accepted.push((query, lookup));
        }

        let permits = &self.0.scheduler.lookup_permits(work, owner);
        let fetch = |(query, lookup): (Query, Lookup)| async move {
            let _permit = OptionFuture::from(permits.as_deref().map(Semaphore::acquire)).await;
            let found = world.lookup(&guest.principal, &lookup).await;
            found.map(|objects| Answer { query, objects }).map_err(|cause| Failure::of_lookup(&lookup, cause))
        };
        let mut answers = stream::iter(accepted).map(fetch).buffered(CONCURRENCY);
        while let Some(answer) = answers.next().await.transpose()? {
            let bytes = record.state.count_answer(&answer.objects, self.limits())?;
            self.reserve(work, owner, &mut record.reservation, bytes)?;
            record.answers.push(answer);
        }
        Ok(())
    }

    /// Counts what an admission request holds against its tenant's quota.
    pub(crate) fn reserve(
        &self,
        work: Work,
        owner: &Owner,
        held: &mut Reservation,
        bytes: usize,
    ) -> Result<(), Failure> {
        match work {
            Work::Admission | Work::SlowAdmission => self.0.quota.add(owner, held, bytes),
            Work::Advisory | Work::SlowAdvisory => self.0.advisory_quota.add(owner, held, bytes),
            // Other work comes a few calls at a time, and its results may be kept for long.
            _ => Ok(()),
        }
    }
}
