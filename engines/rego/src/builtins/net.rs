//! CIDR ranges. As in Go, an IPv4 address written in IPv6 form is that IPv4 address.
//!
//! regorus has only three of these builtins. It accepts `10.0.0.0/+8`, and treats the IPv6 form as another address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{Arguments, Builtin, Context, expansive, pure, truth};
use crate::value::Value;

pub(super) const BUILTINS: &[Builtin] = &[
    pure("net.cidr_is_valid", 1, |_, [text, ..]| truth(text.as_str().and_then(Network::parse).is_some())),
    pure("net.cidr_contains", 2, |_, [outer, inner, ..]| contains(outer.as_str()?, inner.as_str()?).map(Value::from)),
    pure("net.cidr_overlap", 2, |_, [outer, inner, ..]| contains(outer.as_str()?, inner.as_str()?).map(Value::from)),
    pure("net.cidr_intersects", 2, |_, [a, b, ..]| {
        let a = Network::parse(a.as_str()?)?;
        let b = Network::parse(b.as_str()?)?;
        truth(a.contains(b) || b.contains(a))
    }),
    pure("net.cidr_contains_matches", 2, contains_matches),
    pure("net.cidr_merge", 1, merge),
    expansive("net.cidr_expand", 1, |cx, [text, ..]| {
        let network = Network::parse(text.as_str()?)?;
        let all: Vec<_> = (network.first()..=network.last()).map(|bits| cx.heap.string(&show(bits))).collect();
        cx.set(all)
    }),
];

/// IPv4 is held in its IPv6 form, so its prefixes start at 96.
#[derive(Clone, Copy)]
struct Network {
    address: u128,
    prefix: u32,
}

fn is_v4(bits: u128) -> bool {
    bits >> 32 == 0xffff
}

fn show(bits: u128) -> String {
    Ipv6Addr::from_bits(bits).to_canonical().to_string()
}

impl Network {
    fn host(text: &str) -> Option<Self> {
        let address = match text.parse().ok()? {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Some(Self { address: address.to_bits(), prefix: 128 })
    }

    fn parse(text: &str) -> Option<Self> {
        let (address, prefix) = text.split_once('/').filter(|(_, prefix)| !prefix.starts_with('+'))?;
        let prefix = u32::from(prefix.parse::<u8>().ok()?) + if address.contains(':') { 0 } else { 96 };
        let network = Self { prefix, ..Self::host(address).filter(|_| prefix <= 128)? };
        Some(Self { address: network.first(), prefix })
    }

    fn host_bits(self) -> u128 {
        u128::MAX.checked_shr(self.prefix).unwrap_or(0)
    }

    fn first(self) -> u128 {
        self.address & !self.host_bits()
    }

    fn last(self) -> u128 {
        self.address | self.host_bits()
    }

    fn contains(self, inner: Self) -> bool {
        is_v4(self.address) == is_v4(inner.address) && self.first() <= inner.first() && inner.last() <= self.last()
    }

    fn text(self) -> String {
        format!("{}/{}", show(self.address), if is_v4(self.address) { self.prefix - 96 } else { self.prefix })
    }
}

fn contains(outer: &str, inner: &str) -> Option<bool> {
    Some(Network::parse(outer)?.contains(Network::host(inner).or_else(|| Network::parse(inner))?))
}

/// Each range in an operand, with what names it in the result. A range may lead a tuple, where its type
/// counts only once it is compared.
fn named_ranges(operand: Value) -> Vec<(Value, Option<Value>)> {
    let mut ranges = Vec::from_iter(operand.as_str().map(|_| (operand, Some(operand))));
    operand.any_entry(|name, item| {
        ranges.push((name, item.as_str().map(|_| item).or_else(|| item.as_array()?.first().copied())));
        false
    });
    ranges
}

fn contains_matches(cx: &mut Context, &[outers, inners, ..]: &Arguments) -> Option<Value> {
    let mut matches = Vec::new();
    let inners = named_ranges(inners);
    for (outer_name, outer) in named_ranges(outers) {
        let outer = outer?;
        for &(inner_name, inner) in &inners {
            if contains(outer.as_str()?, inner?.as_str()?)? {
                matches.push(cx.heap.array(&[outer_name, inner_name]));
            }
        }
    }
    cx.set(matches)
}

/// A bare IPv4 address stands for its class A, B or C network.
fn classful(text: &str) -> Option<Network> {
    let host = Network::host(text).filter(|host| is_v4(host.address))?;
    let class = Ipv4Addr::from_bits(host.address as u32).octets()[0].leading_ones().min(2);
    Some(Network { prefix: 104 + 8 * class, ..host })
}

fn merge(cx: &mut Context, [items, ..]: &Arguments) -> Option<Value> {
    let read = |item: &Value| item.as_str().and_then(|text| Network::parse(text).or_else(|| classful(text)));
    let mut networks = items.as_items()?.iter().map(read).collect::<Option<Vec<_>>>()?;
    networks.sort_by_key(|network| (network.first(), network.prefix));
    let mut merged: Vec<Network> = Vec::new();
    for mut network in networks {
        if let Some(last) = merged.last_mut().filter(|last| network.last() <= last.last()) {
            last.address = last.first();
            continue;
        }
        while let Some(last) = merged.pop_if(|last| {
            last.prefix == network.prefix && last.first() ^ network.first() == network.host_bits().wrapping_add(1)
        }) {
            network = Network { address: last.first(), prefix: last.prefix - 1 };
        }
        merged.push(network);
    }
    let texts: Vec<_> = merged.into_iter().map(|network| cx.heap.string(&network.text())).collect();
    cx.set(texts)
}
