//! Finds a chain from a certificate to a root, by Go's rules.

use std::net::IpAddr;

use super::certificate::Certificate;
use crate::value::Value;

/// The names of Go's purposes, in the order of their numbers.
const PURPOSES: &str = "Any ServerAuth ClientAuth CodeSigning EmailProtection IPSECEndSystem IPSECTunnel IPSECUser \
    TimeStamping OCSPSigning MicrosoftServerGatedCrypto NetscapeServerGatedCrypto MicrosoftCommercialCodeSigning \
    MicrosoftKernelCodeSigning";
const ANY_PURPOSE: u8 = 0;
const SERVER: u8 = 1;
const SIGNS_CERTIFICATES: u16 = 1 << 5;
/// Go checks at most this many signatures for one chain.
const MAX_SIGNATURES: usize = 100;

pub(super) struct Options<'a> {
    /// In nanoseconds since the Unix epoch.
    pub(super) now: i64,
    pub(super) host: &'a str,
    pub(super) purposes: Vec<u8>,
}

impl<'a> Options<'a> {
    pub(super) fn read(mut self, given: &'a Value) -> Option<Self> {
        for [key, value] in given.as_object()? {
            match key.as_str() {
                Some("DNSName") => self.host = value.as_str()?.trim_matches('"'),
                Some("CurrentTime") => self.now = value.as_i64()?,
                Some("MaxConstraintComparisons") => _ = value.as_i64()?,
                Some("KeyUsages") => {
                    let number =
                        |name: &str| PURPOSES.split(' ').position(|known| name.strip_prefix("KeyUsage") == Some(known));
                    let names = value.as_items()?.iter().filter_map(|name| name.as_str());
                    self.purposes = names.map(|name| Some(number(name)? as u8)).collect::<Option<_>>()?;
                }
                Some(_) => return None,
                None => {}
            }
        }
        Some(self)
    }
}

/// The first certificate is the root and the last the leaf. The chain starts at the leaf.
pub(super) fn find<'c>(all: &'c [Certificate<'c>], options: &Options) -> Option<Vec<&'c Certificate<'c>>> {
    let [root, intermediates @ .., leaf] = all else { return None };
    let mut search = Search { root, intermediates, options, chain: vec![leaf], signatures: 0 };
    let is_named = options.host.is_empty() || names_host(leaf, options.host);
    let is_found = is_named
        && search.is_valid(leaf)
        && if leaf.raw == root.raw { search.serves_purpose() } else { search.extend() };
    is_found.then_some(search.chain)
}

struct Search<'c, 'o> {
    root: &'c Certificate<'c>,
    intermediates: &'c [Certificate<'c>],
    options: &'o Options<'o>,
    chain: Vec<&'c Certificate<'c>>,
    signatures: usize,
}

impl Search<'_, '_> {
    fn is_valid(&self, certificate: &Certificate) -> bool {
        let [start, end] = certificate.validity.map(|seconds| i128::from(seconds) * 1_000_000_000);
        certificate.constraints.unhandled.is_empty() && (start..=end).contains(&self.options.now.into())
    }

    fn serves_purpose(&self) -> bool {
        let allows = |certificate: &Certificate, wanted: u8| {
            let purposes = &certificate.constraints.purposes;
            purposes.is_empty() || purposes.contains(&Ok(ANY_PURPOSE)) || purposes.contains(&Ok(wanted))
        };
        let wanted = if self.options.purposes.is_empty() { &[SERVER] } else { &self.options.purposes[..] };
        wanted.iter().any(|&wanted| wanted == ANY_PURPOSE || self.chain.iter().all(|one| allows(one, wanted)))
    }

    /// Completes the chain, or leaves it as it was.
    fn extend(&mut self) -> bool {
        let Some(&child) = self.chain.last() else { return false };
        for (position, parent) in [self.root].into_iter().chain(self.intermediates).enumerate() {
            let is_repeated = self.chain.iter().any(|known| known.subject == parent.subject && known.key == parent.key);
            if parent.subject != child.issuer || is_repeated || self.signatures == MAX_SIGNATURES {
                continue;
            }
            self.signatures += 1;
            let is_root = position == 0;
            let may_issue = match parent.constraints.basic {
                Some((is_authority, most)) => is_authority && (most < 0 || self.chain.len() as i64 - 1 <= most),
                None => is_root && parent.version < 3,
            };
            let usage = parent.constraints.key_usage;
            if may_issue
                && (usage == 0 || usage & SIGNS_CERTIFICATES != 0)
                && self.is_valid(parent)
                && parent.key.verifies(child.algorithm, child.signed, &child.signature)
            {
                self.chain.push(parent);
                let is_complete = if is_root { self.serves_purpose() } else { self.extend() };
                if is_complete {
                    return true;
                }
                self.chain.pop();
            }
        }
        false
    }
}

fn names_host(leaf: &Certificate, host: &str) -> bool {
    let names = &leaf.constraints.names;
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    if let Ok(address) = bare.parse::<IpAddr>() {
        return names.addresses.contains(&address.to_canonical());
    }
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let is_name = |name: &str| name.split('.').all(is_label);
    let trimmed = host.strip_suffix('.').unwrap_or(host);
    names.dns.iter().any(|name| match name.strip_prefix("*.") {
        Some(parent) if is_name(trimmed) && is_name(parent) => {
            trimmed.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(parent))
        }
        None if is_name(trimmed) && is_name(name) => trimmed.eq_ignore_ascii_case(name),
        _ => host != "." && host.eq_ignore_ascii_case(name),
    })
}
