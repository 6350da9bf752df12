//! A policy that judges requests and also claims keys.

use witgate_sdk::{prelude::*, testing::Case};

#[derive(Deserialize, JsonSchema)]
struct Parameters {
    noun: String,
}

policy!(review, About::new("Names are unique").kind("", "ConfigMap"), claims = claims);

fn review(_: &Request, _: Parameters) -> Result<Verdict> {
    Ok(Verdict::allow())
}

fn claims(claimant: &Claimant, parameters: Parameters) -> Result<Vec<Claim>> {
    let metadata = claimant.metadata()?;
    let name = Claim::new(metadata.name).parent("*").shared_by(metadata.namespace).noun(parameters.noun);
    Ok(vec![name, "any".into(), "any".into()])
}

#[test]
fn a_case_gives_the_claims_of_its_object() {
    let case = Case::new(json!({"metadata": {"name": "web", "namespace": "a"}}));
    assert!(case.claims(claims).unwrap_err().to_string().starts_with("cannot read the parameters"));
    let name = Claim::new("web").parent("*").shared_by("a").noun("name");
    assert_eq!(case.parameters(json!({"noun": "name"})).claims(claims).unwrap(), ["any".into(), name]);
    assert!(WitgateGuest::claims("[", r#"{"noun": "name"}"#).unwrap_err().starts_with("cannot read the object"));
}
