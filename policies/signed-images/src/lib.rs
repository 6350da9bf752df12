//! Every image is signed by a listed key or identity, and a Pod names the digest that was verified.
//!
//! A Pod that names a tag gets both a patch and a violation. Mutation takes the patch, and validation sees the final
//! object. So a tag that is still there by then, or is back, is refused, and what passes was verified by its digest.

mod pattern;

use witgate_sdk::{
    Signature, Signatures,
    image::{Image, Repository},
    prelude::*,
};

const PUBLIC_KEY: &str = r"^\s*(-----BEGIN PUBLIC KEY-----[A-Za-z0-9+/=\s]+-----END PUBLIC KEY-----\s*)+$";
/// At most one `*`, at either end. Anyone can get a certificate, so `*` alone would accept anyone.
const SUBJECT: &str = r"^(\*?[^*]+|[^*]+\*)$";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend(
    "if" = {"required": ["identities"], "properties": {"identities": {"minItems": 1}}},
    "else" = {"required": ["publicKeys"], "properties": {"publicKeys": {"minItems": 1}}},
))]
struct Parameters {
    /// The texts of cosign.pub files. A signature by any one key or identity is enough. Required without identities.
    #[schemars(length(max = 16), inner(pattern(PUBLIC_KEY)))]
    public_keys: Vec<String>,
    /// Who may sign without a key. The cluster's administrator must have set trustedRoots.
    identities: Vec<Identity>,
    /// Predicate types, such as `https://slsa.dev/provenance/v1`. One of the same signers must have attested each.
    #[schemars(length(max = 16))]
    attestations: Vec<String>,
    /// The repositories to check, such as `registry.example.com/team`, with `*` for any text. Empty checks all.
    #[schemars(inner(pattern(pattern::SYNTAX)))]
    images: Vec<String>,
    /// The repositories to leave unchecked, in the same form.
    #[schemars(inner(pattern(pattern::SYNTAX)))]
    excluded_images: Vec<String>,
    /// Secrets to try after the Pod's own. They are in the policy's namespace, or for a cluster policy in witgate's.
    #[schemars(length(max = 16))]
    pull_secrets: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Identity {
    /// The OIDC issuer that vouched for the signer, such as `https://token.actions.githubusercontent.com`.
    #[schemars(pattern(r"^[^*]+$"))]
    issuer: String,
    /// The signer's email address or URI. It may start or end with `*`.
    #[schemars(pattern(SUBJECT))]
    subject: String,
}

policy!(
    review,
    About::new("Images are signed, and Pods run the digests that were verified").workloads().mutates().reads_images()
);

fn review(request: &Request, parameters: Parameters) -> Result<Verdict> {
    let (mut messages, mut lookups) = (Vec::new(), Vec::new());
    let fields = request.new_images()?;
    for field in &fields {
        match Image::parse(&field.reference) {
            None => messages.push(format!("{field}: image {} is not a valid reference", field.reference)),
            Some(image) if parameters.checks(&image.repository) => {
                lookups.push((
                    field,
                    image.digest.is_some(),
                    request.cluster().signatures(parameters.lookup(&field.reference)),
                ));
            }
            Some(_) => {}
        }
    }
    // GitOps tools compare a workload with its manifest, and would undo a digest there.
    let is_pod = match request.kind() {
        // A review in a file may leave its kind out.
        "" => request.object::<Value>()?["kind"] == "Pod",
        kind => kind == "Pod" && request.group().is_empty(),
    };
    let mut patch = Vec::new();
    for (field, is_pinned, found) in lookups {
        let (found, reference) = (found?, &field.reference);
        match (parameters.fault(&found), &found.incomplete) {
            (Some(_), Some(cause)) => return Err(format!("cannot tell who has signed {reference}: {cause}").into()),
            (Some(fault), None) => messages.push(format!("{field}: image {reference} {fault}")),
            (None, _) if is_pod && !is_pinned => {
                messages.push(format!("{field}: image {reference} is signed, but is not pinned to {}", found.digest));
                patch.push(field.replacement(&format!("{reference}@{}", found.digest)));
            }
            (None, _) => {}
        }
    }
    let verdict = Verdict::from_iter(messages);
    Ok(if patch.is_empty() { verdict } else { verdict.with_patch(patch.into()) })
}

impl Parameters {
    fn checks(&self, repository: &Repository) -> bool {
        let is_among = |patterns: &[String]| patterns.iter().any(|pattern| pattern::chooses(pattern, repository));
        (self.images.is_empty() || is_among(&self.images)) && !is_among(&self.excluded_images)
    }

    fn lookup(&self, reference: &str) -> ImageLookup {
        let lookup = ImageLookup::new(reference).pull_secrets(&self.pull_secrets);
        lookup.public_keys(&self.public_keys).attestations(&self.attestations)
    }

    /// The host has tried no keys but these.
    fn accepts(&self, Signature { public_key, issuer, subject, .. }: &Signature) -> bool {
        let is_signer = |wanted: &Identity| {
            issuer.as_ref() == Some(&wanted.issuer)
                && subject.as_ref().is_some_and(|name| pattern::fits(&wanted.subject, name))
        };
        public_key.is_some() || self.identities.iter().any(is_signer)
    }

    fn fault(&self, found: &Signatures) -> Option<String> {
        if !found.signatures.iter().any(|signature| self.accepts(signature)) {
            let by_other = |Signature { issuer, subject, .. }: &Signature| {
                Some(format!("it is signed by {} of {}", subject.as_ref()?, issuer.as_ref()?))
            };
            let hints = found.signatures.iter().filter_map(by_other).chain(found.rejected.iter().cloned());
            let hints: String = hints.take(2).flat_map(|hint| ["; ".to_owned(), hint]).collect();
            return Some(format!("is not signed by an accepted key or identity{hints}"));
        }
        let is_attested = |wanted: &String| {
            found.attestations.iter().any(|one| one.predicate_type.as_ref() == Some(wanted) && self.accepts(one))
        };
        let lacking = self.attestations.iter().find(|wanted| !is_attested(wanted))?;
        Some(format!("has no attestation of the type {lacking} by an accepted key or identity"))
    }
}

#[cfg(test)]
mod tests {
    use witgate_sdk::testing::Case;

    use super::*;

    #[test]
    fn a_signer_that_may_be_among_what_was_not_read_is_a_failure() {
        let judge = |subject: &str| {
            let pod =
                json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "app", "image": "app:1"}]}});
            let found = json!({"digest": "sha256:1", "signatures": [{"issuer": "i", "subject": subject}], "incomplete": "too many"});
            let case = Case::new(pod).parameters(json!({"identities": [{"issuer": "i", "subject": "ci"}]}));
            case.image("app:1", found).review(review).map_err(|error| error.to_string())
        };
        assert_eq!(judge("other").unwrap_err(), "cannot tell who has signed app:1: too many");
        assert_eq!(judge("ci").unwrap().object["spec"]["containers"][0]["image"], "app:1@sha256:1");
    }
}
