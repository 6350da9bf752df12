//! The only way from a guest's queries to the world.

use std::time::Instant;

use futures::{StreamExt, future::OptionFuture, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use witgate_api::model::Owner;
use witgate_sandbox::Query;
use witgate_semantics::{
    Found,
    image::{self, PodSpec, PullSecrets},
    lookup::{self, LookupLoop, Reader},
};

use crate::{
    Evaluator, Failure, Freshness, Lookup, World, guest::Guest, input::Input, quota::Reservation, run::CallContext,
    schedule::Work,
};

/// Of one guest's queries, this many are fetched at a time.
const CONCURRENCY: usize = 8;

/// What a query found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// Exactly as the guest asked it.
    pub query: Query,
    pub objects: Found,
}

impl Answer {
    /// Whether anyone who may see the request may see it too: a kind's schema, or who has signed an image.
    pub fn is_public(&self) -> bool {
        let Query { api_version, kind, label_selector, .. } = &self.query;
        lookup::is_schema(api_version, kind) || image::is_only_of_signers(api_version, kind, label_selector.as_deref())
    }

    pub(crate) fn borrowed(&self) -> witgate_sandbox::Answer<'_> {
        witgate_sandbox::Answer { query: &self.query, objects: self.objects.iter().collect() }
    }
}

/// All that one guest has asked on one input.
#[derive(Default)]
pub(crate) struct LookupRecord {
    pub(crate) answers: Vec<Answer>,
    /// The lookup behind each answer, and then those that failed, since their result may change.
    pub(crate) lookups: Vec<Lookup>,
    pub(crate) reservation: Reservation,
    state: LookupLoop,
    /// Once this is set, no answer comes from a watch.
    read_since: Option<Instant>,
    /// Those of the guest's input, once it has looked up an image.
    pull_secrets: Option<PullSecrets>,
}

impl LookupRecord {
    /// Whether a watch gave an answer that may lack an object which has just been created.
    pub(crate) fn may_lack_objects(&self) -> bool {
        self.answers.iter().any(may_lack_objects)
    }
}

fn may_lack_objects(Answer { query, objects }: &Answer) -> bool {
    objects.is_from_watch && (query.name.is_none() || objects.is_empty())
}

impl Evaluator {
    /// Asks the API server again for the answers that may lack an object. Says whether any has changed.
    pub(crate) async fn confirm(
        &self,
        record: &mut LookupRecord,
        guest: &Guest,
        work: Work,
        world: &dyn World,
    ) -> Result<bool, Failure> {
        let since = *record.read_since.insert(Instant::now());
        let doubtful: Vec<_> = (0..record.answers.len()).filter(|at| may_lack_objects(&record.answers[*at])).collect();
        let lookups = &record.lookups;
        let fetch = |at: usize| async move {
            (at, self.fetch_one(&lookups[at], Freshness::Since(since), guest, work, world).await)
        };
        let mut confirmations = stream::iter(doubtful).map(fetch).buffered(CONCURRENCY);
        let mut has_changed = false;
        while let Some((at, found)) = confirmations.next().await {
            let (found, earlier) = (found?, &mut record.answers[at].objects);
            if found == *earlier {
                earlier.is_from_watch = false;
                continue;
            }
            record.state.replace_answer(earlier, &found, self.limits())?;
            let growth = found.bytes().saturating_sub(earlier.bytes());
            self.reserve(work, &guest.principal.owner, &mut record.reservation, growth)?;
            *earlier = found;
            has_changed = true;
        }
        Ok(has_changed)
    }

    async fn fetch_one(
        &self,
        lookup: &Lookup,
        freshness: Freshness,
        guest: &Guest,
        work: Work,
        world: &dyn World,
    ) -> Result<Found, Failure> {
        // Registries have turns of their own, so one that does not answer takes none of these.
        let permits = self.0.scheduler.lookup_permits(work, &guest.principal.owner).filter(|_| lookup.image.is_none());
        let _permit = OptionFuture::from(permits.as_deref().map(Semaphore::acquire)).await;
        world.lookup(&guest.principal, lookup, freshness).await.map_err(|cause| Failure::of_lookup(lookup, cause))
    }

    /// Answers one round of a guest's queries, and adds them to `record`.
    pub(crate) async fn answer(
        &self,
        queries: Vec<Query>,
        record: &mut LookupRecord,
        guest: &Guest,
        input: &Input,
        work: Work,
        CallContext { home, requester, world, .. }: CallContext<'_>,
    ) -> Result<(), Failure> {
        let owner = &guest.principal.owner;
        let tenant = if let Owner::Tenant(namespace) = owner { Some(namespace.as_str()) } else { None };
        let reads =
            guest.description().map(|module| module.reads.iter().map(|read| (&*read.group, &*read.kind)).collect());
        let reader = Reader { tenant, home, requester, reads, limits: self.limits() };
        record.state.start_round(self.limits())?;
        let mut accepted = Vec::new();
        for query in queries {
            let Query { api_version, kind, namespace, name, label_selector } = query.clone();
            let asked = lookup::Query { api_version, kind, namespace, name, label_selector };
            let Some(mut lookup) = record.state.accept(asked, &reader)? else { continue };
            if lookup.is_of_objects() {
                match world.is_namespaced(&lookup.api_version, &lookup.kind).await {
                    Ok(is_namespaced) => lookup.place(is_namespaced, &reader)?,
                    Err(cause) => return Err(Failure::of_lookup(&Lookup { namespace: None, ..lookup }, cause)),
                }
            }
            if let Some(image) = &mut lookup.image {
                let read = || PodSpec::within(&input.current()).pull_secrets();
                image.of_pod = record.pull_secrets.get_or_insert_with(read).clone();
            }
            record.lookups.push(lookup.clone());
            accepted.push((query, lookup));
        }

        let freshness = record.read_since.map_or(Freshness::Watched, Freshness::Since);
        let fetch = |(query, lookup): (Query, Lookup)| async move {
            self.fetch_one(&lookup, freshness, guest, work, world).await.map(|objects| Answer { query, objects })
        };
        let mut answers = stream::iter(accepted).map(fetch).buffered(CONCURRENCY);
        while let Some(answer) = answers.next().await.transpose()? {
            record.state.count_answer(&answer.objects, self.limits())?;
            self.reserve(work, owner, &mut record.reservation, answer.objects.bytes())?;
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
