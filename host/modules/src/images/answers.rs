//! The steps of one lookup, each of which is cached by itself, and the JSON that a guest gets.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use serde::Serialize;
use serde_json::value::RawValue;
use witgate_api::model::{Identity, Repository};
use witgate_evaluate::Found;
use witgate_semantics::image::{ImageLookup, Question, SignatureQuestion};

use super::cache::{Asker, Cache, FAILURE_LIFE, Kept, Step};
use crate::oci::{Client, Keys, Material, OciError, TrustedRoots, UserOptions, Verification, Wanted};

/// A Pod that is created just after a push must get the new image.
const TAG_LIFE: Duration = Duration::from_secs(5);
/// Also how long a signature that was deleted, or credentials that were revoked, still count.
const DIGEST_LIFE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(super) struct Asking<'a> {
    pub(super) cache: &'a Arc<Cache>,
    pub(super) roots: &'a TrustedRoots,
    pub(super) asker: &'a Asker,
    pub(super) image: &'a ImageLookup,
}

struct FetchedMaterial {
    material: Material,
    /// No other fetch has it, so it stands for the material in a key.
    number: u64,
}

impl Asking<'_> {
    /// Docker's credential helpers are programs, which are too slow to run for each lookup.
    pub(super) async fn users_client(self) -> Result<Arc<Client>, OciError> {
        let repository = self.image.reference.repository.clone();
        let step = Step::at(self.image.reference.repository.host(), ("client", &repository));
        let read = async move { Ok(Kept::new(UserOptions::default().client(&repository).await?, 0, DIGEST_LIFE)) };
        self.cache.get(self.asker, step, read).await
    }

    pub(super) async fn digest(self, client: &Arc<Client>) -> Result<Arc<String>, OciError> {
        let (client, reference) = (client.clone(), self.image.reference.clone());
        let mut step = self.step(&client, ("digest", reference.version()));
        step.may_change = reference.digest.is_none();
        let life = if step.may_change { TAG_LIFE } else { DIGEST_LIFE };
        self.cache.get(self.asker, step, async move { Ok(Kept::new(client.resolve(&reference).await?, 0, life)) }).await
    }

    pub(super) async fn answer(self, client: &Arc<Client>, digest: &str) -> Result<Found, OciError> {
        let found = match &self.image.question {
            Question::Image { platform } => self.image(client.clone(), digest.to_owned(), platform.clone()).await,
            Question::Signatures(question) => self.signatures(client.clone(), digest, question).await,
        };
        found.map(Arc::unwrap_or_clone)
    }

    async fn image(
        self,
        client: Arc<Client>,
        digest: String,
        platform: Option<String>,
    ) -> Result<Arc<Found>, OciError> {
        let repository = self.image.reference.repository.clone();
        let step = self.step(&client, ("image", &digest, &platform));
        let fetch = async move { kept(&client.image(&repository, &digest, platform.as_deref()).await?) };
        self.cache.get(self.asker, step, fetch).await
    }

    async fn signatures(
        self,
        client: Arc<Client>,
        digest: &str,
        question: &SignatureQuestion,
    ) -> Result<Arc<Found>, OciError> {
        let wanted =
            if question.attestations.is_empty() { Wanted::Signatures } else { Wanted::SignaturesAndAttestations };
        let fetched = self.material(client, digest.to_owned(), wanted).await?;
        let step = Step::on_cpu(("verified", fetched.number, question));
        let (repository, digest) = (self.image.reference.repository.clone(), digest.to_owned());
        let (question, roots) = (question.clone(), self.roots.clone());
        let verify = move || {
            let parse = |(index, pem): (usize, &String)| Keys::parse(&format!("publicKeys[{index}]"), pem);
            let keys: Vec<_> = question.public_keys.iter().enumerate().map(parse).collect::<Result<_, _>>()?;
            kept(&Signatures::new(&repository, &digest, &question, &fetched.material.verify(&keys, &roots))?)
        };
        let lost = |error: tokio::task::JoinError| OciError::Unavailable(error.to_string());
        self.cache.get(self.asker, step, async move { tokio::task::spawn_blocking(verify).await.map_err(lost)? }).await
    }

    async fn material(
        self,
        client: Arc<Client>,
        digest: String,
        wanted: Wanted,
    ) -> Result<Arc<FetchedMaterial>, OciError> {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let repository = self.image.reference.repository.clone();
        let mut step = self.step(&client, ("material", &digest, wanted));
        step.may_change = true;
        let fetch = async move {
            let material = client.signatures(&repository, &digest, wanted).await?;
            let (bytes, life) = (material.size(), material.incomplete().map_or(DIGEST_LIFE, |_| FAILURE_LIFE));
            Ok(Kept::new(FetchedMaterial { material, number: NUMBERS.fetch_add(1, Relaxed) }, bytes, life))
        };
        self.cache.get(self.asker, step, fetch).await
    }

    /// What one client has been given answers only those who have the same credentials.
    fn step(self, client: &Client, what: impl std::hash::Hash) -> Step {
        let repository = &self.image.reference.repository;
        Step::at(repository.host(), (what, repository, &client.credentials))
    }
}

fn kept(answer: &impl Serialize) -> Result<Kept<Found>, OciError> {
    let found =
        Found::from_iter([serde_json::to_string(answer).map_err(|error| OciError::Invalid(error.to_string()))?]);
    Ok(Kept::new(found.clone(), found.bytes(), DIGEST_LIFE))
}

#[derive(Serialize)]
struct Signatures<'a> {
    repository: &'a Repository,
    digest: &'a str,
    signatures: Vec<Entry<'a>>,
    attestations: Vec<Entry<'a>>,
    rejected: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    incomplete: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    public_key: Option<&'a String>,
    #[serde(flatten)]
    identity: Option<&'a Identity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    claims: Option<&'a BTreeMap<&'static str, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Option<&'a String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    predicate_type: Option<&'a String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    predicate: Option<&'a RawValue>,
}

impl<'a> Signatures<'a> {
    fn new(
        repository: &'a Repository,
        digest: &'a str,
        question: &'a SignatureQuestion,
        Verification { verified, rejected, incomplete }: &'a Verification,
    ) -> Result<Self, OciError> {
        let entries = verified.iter().map(|one| Entry {
            public_key: one.key.and_then(|index| question.public_keys.get(index)),
            identity: one.identity.as_ref(),
            claims: one.identity.as_ref().map(|_| &one.claims),
            time: one.time.as_ref(),
            predicate_type: one.predicate_type.as_ref(),
            predicate: one.predicate.as_deref().filter(|_| question.predicates),
        });
        let is_asked = |entry: &Entry| entry.predicate_type.is_none_or(|name| question.attestations.contains(name));
        let (signatures, attestations): (Vec<_>, Vec<_>) =
            entries.filter(is_asked).partition(|entry| entry.predicate_type.is_none());
        // An empty answer would read as unsigned.
        if let Some(cause) = incomplete.as_ref().filter(|_| signatures.is_empty() && attestations.is_empty()) {
            return Err(cause.clone());
        }
        let incomplete = incomplete.as_ref().map(ToString::to_string);
        Ok(Self { repository, digest, signatures, attestations, rejected, incomplete })
    }
}
