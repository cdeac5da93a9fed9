//! A quick, seeded share of what `fuzz/` does at length.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry::testing::{open_envelope, talk_to_keeper};

/// One host block, and an envelope with a float32 tensor of `len` elements at `offset` in it.
fn envelope(offset: u64, len: u64, stride: i64) -> Vec<u8> {
    let parts: [&[u8]; 8] = [
        &[0b1101],
        &1u32.to_ne_bytes(),
        &[0; 8],
        &[1, 0, 0],
        &offset.to_ne_bytes(),
        &[2, 32, 1, 1],
        &len.to_ne_bytes(),
        &stride.to_ne_bytes(),
    ];
    parts.concat()
}

#[test]
fn a_tensor_must_lie_inside_its_block() {
    assert!(open_envelope(&envelope(0, 256, 4)) && open_envelope(&envelope(1020, 256, -4)));
    for (offset, len, stride) in
        [(4, 256, 4), (0, 257, 4), (0, 2, -4), (u64::MAX, 1, 4), (0, u64::MAX, 4), (0, 3, i64::MAX)]
    {
        assert!(!open_envelope(&envelope(offset, len, stride)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_envelope_causes_no_panic(damage in prop::collection::vec((0..44usize, any::<u8>()), 0..4), len in 2..=44usize) {
        let mut bytes = envelope(0, 256, 4);
        damage.iter().for_each(|(at, byte)| bytes[*at] = *byte);
        open_envelope(&bytes);
        prop_assert!(!damage.is_empty() || open_envelope(&bytes[..len]) == (len == bytes.len()));
    }

    #[test]
    fn the_keeper_outlives_any_packets(packets in prop::collection::vec((prop_oneof![Just(16u8), Just(144), any::<u8>()], 0..3u32, 0..10u32, 0..4u32), 0..6)) {
        let packet = |(lead, version, code, argument): (u8, u32, u32, u32)| [&[lead][..], b"tfry", &version.to_le_bytes(), &code.to_le_bytes(), &argument.to_le_bytes()].concat();
        talk_to_keeper(&packets.into_iter().flat_map(packet).collect::<Vec<_>>());
    }
}
