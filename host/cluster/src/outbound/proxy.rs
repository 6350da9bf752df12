//! Which proxy a request goes through, chosen as Go chooses.
//!
//! hyper-util's matcher differs from Go: it sends loopback addresses to the proxy, takes no port and no `*.DOMAIN` in
//! `NO_PROXY`, and lets `.example.com` cover `example.com` itself.

use std::{fmt, net::IpAddr};

use http::Uri;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use reqwest::Url;

const SOCKS: &str = "socks5h";
const SOCKS_PORT: u16 = 1080;

/// A proxy server. It is displayed without its credentials.
#[derive(Clone)]
pub struct Proxy {
    pub(super) url: Url,
    /// The variable or field that names it.
    setting: &'static str,
}

/// The message does not quote the value, which may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("{0} is not a proxy's URL; write http, https or socks5://[USER:PASSWORD@]HOST:PORT, in percent-encoding")]
pub struct InvalidProxy(&'static str);

impl Proxy {
    pub(crate) fn parse(text: &str, setting: &'static str) -> Result<Self, InvalidProxy> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let scheme = match scheme.to_ascii_lowercase().as_str() {
            "http" => "http",
            "https" => "https",
            // Under either name, Go has the proxy resolve hosts.
            "socks5" | SOCKS => SOCKS,
            _ => return Err(InvalidProxy(setting)),
        };
        // A path or the like is the rest of a password that was not encoded.
        let is_bare = |url: &Url| url.has_host() && url.path().len() <= 1 && url.query().or(url.fragment()).is_none();
        let url = Url::parse(&format!("{scheme}://{rest}")).ok().filter(is_bare);
        url.map(|url| Self { url, setting }).ok_or(InvalidProxy(setting))
    }

    /// The proxy for `target`, by `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, or the same in lower case.
    pub fn from_environment(target: &Uri) -> Result<Option<Self>, InvalidProxy> {
        Self::choose(target, |name| std::env::var(name).ok())
    }

    fn choose(target: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, InvalidProxy> {
        let read = |name: &str| {
            [name, &name.to_ascii_lowercase()].into_iter().filter_map(&variable).find(|value| !value.is_empty())
        };
        let is_plain = target.scheme_str() == Some("http");
        let (setting, default_port) = if is_plain { ("HTTP_PROXY", 80) } else { ("HTTPS_PROXY", 443) };
        let host = target.host().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase();
        let port = target.port_u16().unwrap_or(default_port);
        let is_loopback = host == "localhost" || address(&host).is_some_and(|address| address.is_loopback());
        let exemptions = read("NO_PROXY").unwrap_or_default().to_ascii_lowercase();
        if is_loopback || exemptions.split(',').any(|entry| exempts(entry.trim(), &host, port)) {
            return Ok(None);
        }
        read(setting).map(|text| Self::parse(&text, setting)).transpose()
    }

    pub(super) fn is_socks(&self) -> bool {
        self.url.scheme() == SOCKS
    }

    /// Where to connect. SOCKS runs over plain TCP.
    pub(super) fn connect_url(&self) -> String {
        let scheme = if self.is_socks() { "http" } else { self.url.scheme() };
        format!("{scheme}://{}", self.host_and_port())
    }

    pub(super) fn credentials(&self) -> Option<(String, String)> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (user, password) = (self.url.username(), self.url.password());
        (!user.is_empty() || password.is_some()).then(|| (decode(user), decode(password.unwrap_or_default())))
    }

    /// What to do when the proxy does not pass a connection on to `target`.
    pub(super) fn advice(&self, target: &Uri) -> String {
        if self.setting.ends_with("_PROXY") {
            format!("correct {}, or add {} to NO_PROXY", self.setting, target.host().unwrap_or_default())
        } else {
            format!("correct {}", self.setting)
        }
    }

    fn host_and_port(&self) -> String {
        let port = self.url.port_or_known_default().unwrap_or(SOCKS_PORT);
        format!("{}:{port}", self.url.host_str().unwrap_or_default())
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the proxy {}", self.host_and_port())
    }
}

fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(|address: IpAddr| address.to_canonical())
}

/// Whether an entry of `NO_PROXY` covers a host. Names are not resolved, and a malformed entry covers nothing.
fn exempts(entry: &str, host: &str, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return address(host).is_some_and(|address| network.contains(&address));
    }
    let (name, only_port) = entry.rsplit_once(':').filter(|_| address(entry).is_none()).unwrap_or((entry, ""));
    let name = name.trim_matches(['[', ']']);
    if name.is_empty() || !(only_port.is_empty() || only_port.parse() == Ok(port)) {
        return false;
    }
    if address(name).or(address(host)).is_some() {
        return address(name) == address(host);
    }
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => host == name || host.ends_with(&format!(".{name}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(target: &str, variables: &[(&str, &str)]) -> Result<Option<Proxy>, InvalidProxy> {
        let variable =
            |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned());
        Proxy::choose(&target.parse().unwrap(), variable)
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (list, direct, proxied) in [
            ("example.com", "example.com A.Example.com:6443", "anexample.com example.com.org"),
            (".example.com", "a.example.com", "example.com"),
            ("*.example.com", "a.b.example.com", "example.com"),
            ("EXAMPLE.com:443", "example.com a.example.com:443", "example.com:6443"),
            ("10.96.0.0/12,fd00::/8", "10.96.0.1 [fd00::1]:6443", "10.112.0.1 [fe00::1] example.com"),
            ("10.0.0.1:6443,[fd00::1]:6443", "10.0.0.1:6443 [fd00::1]:6443", "10.0.0.1 [fd00::1] 10.0.0.2:6443"),
            ("fd00::1, 10.0.0.1", "[fd00:0::1] 10.0.0.1:1", "[fd00::2] 110.0.0.1"),
            (" , a b,:443,10.0.0.0/99,0.1,example.org ,", "example.org", "example.com 10.0.0.1"),
            ("example.org,*", "example.com 10.0.0.1", ""),
            ("", "localhost:6443 127.96.0.1 [::1]", "0.0.0.0 example.com"),
        ] {
            let variables = [("HTTPS_PROXY", "proxy:3128"), ("no_proxy", list)];
            for (hosts, is_direct) in [(direct, true), (proxied, false)] {
                for host in hosts.split_whitespace() {
                    let chosen = choose(&format!("https://{host}"), &variables).unwrap();
                    assert_eq!(chosen.is_none(), is_direct, "{host} under {list:?}");
                }
            }
        }
    }

    #[test]
    fn the_scheme_picks_the_variable_and_upper_case_wins_unless_it_is_empty() {
        let variables = [("HTTPS_PROXY", "socks5://a"), ("https_proxy", "b"), ("HTTP_PROXY", ""), ("http_proxy", "c")];
        let shown = |target| choose(target, &variables).unwrap().unwrap().to_string();
        assert_eq!([shown("https://example.com"), shown("http://example.com")], ["the proxy a:1080", "the proxy c:80"]);
    }

    #[test]
    fn credentials_are_decoded_and_never_shown() {
        let proxy = Proxy::parse("https://us%5Cer:hid%40den@proxy/", "HTTPS_PROXY").unwrap();
        assert_eq!(proxy.credentials(), Some((r"us\er".to_owned(), "hid@den".to_owned())));
        assert_eq!([proxy.to_string(), proxy.connect_url()], ["the proxy proxy:443", "https://proxy:443"]);
        for text in ["ftp://user:hidden@proxy", "http://user:1/hidden@proxy", "user:hidden#@proxy", "http://"] {
            let message = choose("https://example.com", &[("HTTPS_PROXY", text)]).err().unwrap().to_string();
            assert!(message.starts_with("HTTPS_PROXY is not") && !message.contains("hidden"), "{message}");
            assert!(choose("https://localhost", &[("HTTPS_PROXY", text)]).unwrap().is_none());
        }
    }
}
