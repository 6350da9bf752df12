//! URLs.

use std::collections::BTreeMap;

use cel::{Env, common::types::CelString};
use witgate_engine_kit::go::url::{self, Colons};

use super::Declared;
use crate::value::{self, Value};

#[derive(Clone, Debug)]
struct Url(url::Url);

opaque!(Url, "kubernetes.URL");

impl PartialEq for Url {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_string() == other.0.to_string()
    }
}

pub(super) fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        function "url" => |text: CelString| parse(text).ok_or("URL parse error during conversion from string")?;
        function "isURL" => |text: CelString| is_url(text);
        method "getScheme" => |url: Url| &*url.0.scheme;
        method "getHost" => |url: Url| lossy(&url.0.host);
        method "getHostname" => |url: Url| lossy(url.0.hostname_and_port().0);
        method "getPort" => |url: Url| lossy(url.0.hostname_and_port().1);
        method "getEscapedPath" => |url: Url| url.0.escaped_path();
        method "getQuery" => |url: Url| query_map(&url.0.query);
    }
    Ok(())
}

pub(super) fn is_url(text: &str) -> bool {
    url::Url::parse_request(text, Colons::Any).is_ok()
}

/// Kubernetes checks a URL as a request's and then reads it as a link, where `//` starts a host even without a scheme.
fn parse(text: &str) -> Option<Url> {
    url::Url::parse(text, Colons::Any).ok().filter(|_| is_url(text)).map(Url)
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn query_map(query: &str) -> Value {
    let mut values = BTreeMap::<String, Vec<Value>>::new();
    for (key, value) in url::query_pairs(query).flatten() {
        values.entry(key).or_default().push(value::string(value));
    }
    value::map(values.into_iter().map(|(key, values)| (key, value::list(values))))
}
