//! Reads how a deleted object ended from the API server's own history.
//!
//! An API server lists objects as of any revision of the last five minutes or more, also after its own restart. So no
//! finalizer and no running watch is needed to learn of a deletion. An older deletion stays unknown.

use kube::{
    Api,
    api::{DynamicObject, ListParams, VersionMatch},
};
use serde_json::{Value, json};

use crate::{Problem, Reason, plan::LastStates, requests::code};

/// One object, which existed at the `resourceVersion` `since`.
pub struct Deleted<'a> {
    pub api: Api<DynamicObject>,
    pub name: &'a str,
    pub uid: &'a str,
    pub since: &'a str,
}

impl Deleted<'_> {
    /// None, if the history does not reach back to the deletion. It is an error if the object still exists.
    pub async fn last_states(&self) -> Result<Option<LastStates>, Problem> {
        let list = self.api.list(&self.by_name()).await.map_err(unavailable)?;
        if list.items.iter().any(|found| found.metadata.uid.as_deref() == Some(self.uid)) {
            return Err(Problem::new(Reason::Unavailable, "it still exists"));
        }
        let now = list.metadata.resource_version.and_then(|version| version.parse().ok());
        let (Ok(since), Some(now)) = (self.since.parse(), now) else { return Ok(None) };
        let Some((end, last)) = self.last_revision(since, now, |_| true).await? else { return Ok(None) };
        let is_unmarked = |state: &Value| state["metadata"]["deletionTimestamp"].is_null();
        let mut marked = None;
        if !is_unmarked(&last)
            && let Some((before, _)) = self.last_revision(since, end, is_unmarked).await?
        {
            marked = self.at(before + 1).await?.flatten();
        }
        Ok(Some(LastStates { last, marked }))
    }

    /// The last revision before `end` at which the object exists and `holds`, found by bisection. Revisions that have
    /// expired come first, then those at which it holds, then the others.
    async fn last_revision(
        &self,
        mut start: u64,
        mut end: u64,
        holds: impl Fn(&Value) -> bool,
    ) -> Result<Option<(u64, Value)>, Problem> {
        let mut found = None;
        while start < end {
            let middle = start + (end - start) / 2;
            match self.at(middle).await? {
                None => found = None,
                Some(Some(state)) if holds(&state) => found = Some((middle, state)),
                Some(_) => {
                    end = middle;
                    continue;
                }
            }
            start = middle + 1;
        }
        Ok(found)
    }

    /// The outer `None` says that the revision has expired.
    async fn at(&self, revision: u64) -> Result<Option<Option<Value>>, Problem> {
        match self.api.list(&self.by_name().at(&revision.to_string()).matching(VersionMatch::Exact)).await {
            Ok(list) => {
                let found = list.items.into_iter().find(|found| found.metadata.uid.as_deref() == Some(self.uid));
                Ok(Some(found.map(|found| json!(found))))
            }
            Err(error) if code(&error) == 410 => Ok(None),
            Err(error) => Err(unavailable(error)),
        }
    }

    fn by_name(&self) -> ListParams {
        ListParams::default().fields(&format!("metadata.name={}", self.name))
    }
}

fn unavailable(error: kube::Error) -> Problem {
    Problem::unavailable(error).about("cannot read its history")
}
