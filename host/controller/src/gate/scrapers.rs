//! Asks the API server whether a token may read `/metrics`, as Kubernetes' own components do.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use http::StatusCode;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{NonResourceAttributes, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use witgate_cluster::{explain, is_allowed};

const CACHE_TIME: Duration = Duration::from_secs(300);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

type Refusal = (StatusCode, String);

pub(super) struct Scrapers {
    client: Client,
    /// The digests of the tokens that were admitted, and when.
    admitted: Mutex<HashMap<[u8; 32], Instant>>,
    /// One review at a time, so that made-up tokens put no load on the API server.
    turn: Semaphore,
}

impl Scrapers {
    pub(super) fn new(client: Client) -> Self {
        Self { client, admitted: Mutex::default(), turn: Semaphore::new(1) }
    }

    pub(super) async fn admit(&self, token: &str) -> Result<(), Refusal> {
        let digest = Sha256::digest(token).into();
        if self.admitted.lock().get(&digest).is_some_and(|since| since.elapsed() < CACHE_TIME) {
            return Ok(());
        }
        let reviewed = tokio::time::timeout(REQUEST_TIMEOUT, self.review(token)).await;
        reviewed.map_err(|late| unchecked(&late.to_string()))??;
        let mut admitted = self.admitted.lock();
        admitted.retain(|_, since| since.elapsed() < CACHE_TIME);
        admitted.insert(digest, Instant::now());
        Ok(())
    }

    async fn review(&self, token: &str) -> Result<(), Refusal> {
        let _turn = self.turn.acquire().await;
        let failed = |error| unchecked(&explain(&error));
        let spec = TokenReviewSpec { token: token.to_owned().into(), ..TokenReviewSpec::default() };
        let review = TokenReview { spec, ..TokenReview::default() };
        let answer = Api::all(self.client.clone()).create(&PostParams::default(), &review).await.map_err(failed)?;
        let user = answer.status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
        let user = user.ok_or((StatusCode::UNAUTHORIZED, "the API server does not know this token".to_owned()))?;
        let metrics = NonResourceAttributes { path: Some("/metrics".to_owned()), verb: Some("get".to_owned()) };
        let asked = SubjectAccessReviewSpec { non_resource_attributes: Some(metrics), ..Default::default() };
        if is_allowed(self.client.clone(), &user, asked).await.map_err(failed)? {
            return Ok(());
        }
        let (name, rule) = (user.username.unwrap_or_default(), "{nonResourceURLs: [/metrics], verbs: [get]}");
        Err((StatusCode::FORBIDDEN, format!("{name} may not read metrics; bind it to a ClusterRole with {rule}")))
    }
}

fn unchecked(cause: &str) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, format!("cannot check the token: {cause}"))
}
