//! Finds signatures and attestations in a repository, wherever cosign or GitHub leave them.
//!
//! Each place has bounds of its own, so junk in one cannot use up another's.

use std::collections::HashSet;

use bytes::Bytes;
use reqwest::{Method, Response};
use serde::Deserialize;
use serde_json::value::RawValue;
use witgate_api::model::is_digest;

use super::{
    Wanted,
    entry::{BUNDLE, Entry, Form, SIGNING},
    keyless::Annotations,
};
use crate::oci::{
    OciError,
    layout::{ANY_MANIFEST, DOCUMENT_SIZE, Descriptor},
    session::{Session, read},
};

const MOST_PAGES: usize = 16;
/// The most referrers that are read in one place, and the most layers.
const MOST_READ: usize = 64;
const MOST_BYTES: usize = 8 << 20;
/// How registries say that they lack the referrers API.
const NO_SUCH_API: [u16; 5] = [400, 404, 405, 406, 501];
/// The types under which a signature may be listed. Some clients and registries give the type of its config.
const LISTED_AS: [&str; 5] = [
    BUNDLE,
    "application/vnd.dev.cosign",
    "application/vnd.oci.",
    "application/vnd.docker.",
    "application/vnd.unknown.",
];
/// Nobody signs this annotation, so it only saves a download.
const PREDICATE_HINT: &str = "dev.sigstore.bundle.predicateType";

/// Is given each entry, or why it can never count. Says whether to stop.
pub(super) type Take<'a> = dyn FnMut(Result<Entry, String>) -> bool + Send + 'a;

/// Gives the reason why there may be more than `take` was given.
pub(super) async fn search(
    session: &mut Session<'_>,
    digest: &str,
    wanted: Wanted,
    take: &mut Take<'_>,
) -> Result<Option<OciError>, OciError> {
    let (room, seen) = (Room::FULL, HashSet::new());
    let mut search = Search { session, digest, wanted, take, is_done: false, incomplete: None, room, seen, last: None };
    let mut referrers = Vec::new();
    // The tags may hold a signature all the same. An outage shows at the next request.
    search.incomplete = search.list_referrers(&mut referrers).await.err();
    search.referrers(referrers).await?;
    let suffixes: &[_] = if wanted == Wanted::Signatures { &["", ".sig"] } else { &["", ".sig", ".att"] };
    for suffix in suffixes {
        search.room = Room::FULL;
        if let Some(listing) = search.manifest(&(digest.replace(':', "-") + suffix)).await? {
            search.layers(listing.layers).await?;
            search.referrers(listing.manifests).await?;
        }
    }
    Ok(search.incomplete)
}

struct Search<'a, 'b, 'c> {
    session: &'a mut Session<'b>,
    digest: &'a str,
    wanted: Wanted,
    take: &'a mut Take<'c>,
    is_done: bool,
    incomplete: Option<OciError>,
    room: Room,
    /// Referrers, which the API and its fallback tag may both list.
    seen: HashSet<String>,
    /// A blob and its digest. All of a digest's older signatures usually sign the same one.
    last: Option<(String, Vec<u8>)>,
}

/// What may still be read in the current place.
struct Room {
    referrers: usize,
    layers: usize,
    bytes: usize,
}

impl Room {
    const FULL: Self = Self { referrers: MOST_READ, layers: MOST_READ, bytes: MOST_BYTES };
}

impl Search<'_, '_, '_> {
    /// After an error, `found` has the pages before it.
    async fn list_referrers(&mut self, found: &mut Vec<Descriptor>) -> Result<(), OciError> {
        let mut response = self.get(&format!("referrers/{}", self.digest)).await?;
        if NO_SUCH_API.contains(&response.status().as_u16()) {
            return Ok(());
        }
        for page in 1.. {
            let next = self.session.next_page(&response);
            match Listing::parse(&self.body(response).await?) {
                Some(listing) => found.extend(listing.manifests),
                // Some registries answer an unknown path with their web page.
                None if page == 1 => break,
                None => return Err(OciError::Unread("a page of the referrers is malformed".to_owned())),
            }
            let Some(next) = next else { break };
            if page == MOST_PAGES {
                return Err(OciError::Unread(format!("the referrers fill more than {MOST_PAGES} pages")));
            }
            response = self.session.send(Method::GET, next?, ANY_MANIFEST, Bytes::new()).await?;
        }
        Ok(())
    }

    /// Reads the likeliest signatures first, and among those the last listed.
    async fn referrers(&mut self, mut referrers: Vec<Descriptor>) -> Result<(), OciError> {
        let is_listed_as = |referrer: &Descriptor, prefixes: &[&str]| {
            let name = referrer.artifact_type.as_deref().filter(|name| !name.is_empty());
            name.map(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
        };
        referrers.retain(|referrer| {
            is_listed_as(referrer, &LISTED_AS) != Some(false) && !self.is_unwanted(referrer.annotations.as_ref())
        });
        referrers.sort_by_key(|referrer| {
            (!is_attestation(referrer.annotations.as_ref()), is_listed_as(referrer, &[BUNDLE]) == Some(true))
        });
        for Descriptor { digest, .. } in referrers.into_iter().rev() {
            if self.is_done || self.seen.contains(&digest) {
                continue;
            }
            let Some(left) = self.room.referrers.checked_sub(1) else {
                self.leave_unread(format!("there are more than {MOST_READ} referrers"));
                break;
            };
            self.room.referrers = left;
            match self.manifest(&digest).await? {
                Some(listing) if self.is_unwanted(listing.annotations.as_ref()) => {
                    self.is_done = (self.take)(Err(super::ONLY_ATTESTED.to_owned()));
                }
                Some(listing) => self.layers(listing.layers).await?,
                None => {}
            }
            self.seen.insert(digest);
        }
        Ok(())
    }

    async fn layers(&mut self, layers: Vec<Descriptor>) -> Result<(), OciError> {
        for layer in layers.into_iter().rev() {
            let Some(form) = Form::of(&layer) else { continue };
            if self.is_done || !self.make_room(&layer, form) {
                continue;
            }
            let Some(bytes) = self.blob(&layer).await? else { continue };
            match Entry::read(form, &layer.annotations.unwrap_or_default(), &bytes, self.digest) {
                Err(OciError::Unread(bound)) => self.leave_unread(bound),
                read => self.is_done = (self.take)(read.map_err(|junk| junk.to_string())),
            }
            self.last = Some((layer.digest, bytes));
            // `take` may verify, and the next layer may need no request.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Whether the layer is within the bounds.
    fn make_room(&mut self, layer: &Descriptor, form: Form) -> bool {
        let is_signature = form == Form::Simple || self.wanted == Wanted::Signatures;
        let bound = if self.room.layers == 0 {
            format!("there are more than {MOST_READ} in one place")
        } else if is_signature && layer.size > DOCUMENT_SIZE {
            format!("one is larger than {} MiB", DOCUMENT_SIZE >> 20)
        } else if layer.size > self.room.bytes {
            format!("there are more than {} MiB in one place", MOST_BYTES >> 20)
        } else {
            self.room.layers -= 1;
            self.room.bytes -= layer.size;
            return true;
        };
        self.leave_unread(bound);
        false
    }

    async fn blob(&mut self, layer: &Descriptor) -> Result<Option<Vec<u8>>, OciError> {
        let is_same = |(digest, bytes): &(String, Vec<u8>)| *digest == layer.digest && bytes.len() == layer.size;
        if let Some((_, bytes)) = self.last.take().filter(is_same) {
            return Ok(Some(bytes));
        }
        let mut bytes = Vec::new();
        let fetched = self.session.blob(layer, &mut bytes).await;
        self.if_readable(fetched.map(|()| bytes))
    }

    async fn manifest(&mut self, version: &str) -> Result<Option<Listing>, OciError> {
        if self.is_done {
            return Ok(None);
        }
        let fetched = match self.get(&format!("manifests/{version}")).await {
            Ok(response) => self.body(response).await,
            Err(error) => Err(error),
        };
        let Some(text) = self.if_readable(fetched)? else { return Ok(None) };
        if is_digest(version) && witgate_sandbox::digest(&text) != version {
            self.leave_unread(format!("the registry sent other bytes than those of {version}"));
            return Ok(None);
        }
        Ok(Listing::parse(&text))
    }

    async fn get(&mut self, path: &str) -> Result<Response, OciError> {
        self.session.ask(Method::GET, path, ANY_MANIFEST, Bytes::new()).await
    }

    async fn body(&mut self, response: Response) -> Result<Vec<u8>, OciError> {
        read(self.session.accepted(response).await?, DOCUMENT_SIZE, "a list of signatures").await
    }

    /// One signature that is gone or damaged must not hide the others.
    fn if_readable<T>(&mut self, fetched: Result<T, OciError>) -> Result<Option<T>, OciError> {
        match fetched {
            Err(OciError::NotFound(_)) => Ok(None),
            Err(OciError::Invalid(cause)) => {
                self.leave_unread(cause);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn leave_unread(&mut self, cause: String) {
        self.incomplete.get_or_insert(OciError::Unread(cause));
    }

    fn is_unwanted(&self, annotations: Option<&Annotations>) -> bool {
        self.wanted == Wanted::Signatures && is_attestation(annotations)
    }
}

fn is_attestation(annotations: Option<&Annotations>) -> bool {
    annotations.and_then(|annotations| annotations.get(PREDICATE_HINT)).is_some_and(|name| name != SIGNING)
}

/// A manifest or an index, without the items that are malformed.
pub(super) struct Listing {
    pub(super) layers: Vec<Descriptor>,
    manifests: Vec<Descriptor>,
    annotations: Option<Annotations>,
}

impl Listing {
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Parts<'a> {
            #[serde(borrow)]
            layers: Option<Vec<&'a RawValue>>,
            #[serde(borrow)]
            manifests: Option<Vec<&'a RawValue>>,
            #[serde(borrow)]
            annotations: Option<&'a RawValue>,
        }
        let sound = |items: Option<Vec<&RawValue>>| {
            let items = items.into_iter().flatten().filter_map(|item| serde_json::from_str(item.get()).ok());
            items.filter(|item: &Descriptor| is_digest(&item.digest)).collect()
        };
        let Parts { layers, manifests, annotations } = serde_json::from_slice(text).ok()?;
        let annotations = annotations.and_then(|text| serde_json::from_str(text.get()).ok());
        Some(Self { layers: sound(layers), manifests: sound(manifests), annotations })
    }
}
