//! Checks that two sides said the same.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::Engine;

/// The lines of a denial, each as `[policy] message`. Empty for an allow.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Verdict(pub(crate) BTreeSet<String>);

impl Verdict {
    pub(crate) fn of<'a>(messages: impl IntoIterator<Item = &'a str>) -> Self {
        Self(messages.into_iter().flat_map(str::lines).map(str::to_owned).collect())
    }

    pub(crate) fn denies(&self) -> bool {
        !self.0.is_empty()
    }

    fn policies(&self) -> BTreeSet<&str> {
        self.0.iter().filter_map(|line| Some(line.strip_prefix('[')?.split_once(']')?.0)).collect()
    }
}

/// Rego must give OPA's very messages. The other engines word theirs differently, so the same policies must object.
pub(crate) fn compare(engine: Engine, verdicts: &[Verdict], of_opa: &[Verdict]) -> Result<()> {
    ensure!(verdicts.len() == of_opa.len(), "{} answers beside OPA's {}", verdicts.len(), of_opa.len());
    let denied = of_opa.iter().filter(|verdict| verdict.denies()).count();
    ensure!(
        0 < denied && denied < verdicts.len(),
        "some Pods should pass and some not, but {denied} of {} fail",
        verdicts.len()
    );
    let differ = |(verdict, of_opa): &(&Verdict, &Verdict)| match engine {
        Engine::Rego => verdict != of_opa,
        Engine::Cel | Engine::Rust => verdict.policies() != of_opa.policies(),
    };
    match verdicts.iter().zip(of_opa).find(differ) {
        Some((verdict, of_opa)) => bail!("{engine} says {:#?}, and OPA {:#?}", verdict.0, of_opa.0),
        None => Ok(()),
    }
}
