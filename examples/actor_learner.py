"""Actors play a bandit with the learner's latest policy, and the learner trains on their rollouts.

The policy is a `Process` argument, so it is shared: the actors see each update with no message.
"""

import torch

import tensorferry.multiprocessing as mp

ARMS, ACTORS, UPDATES, ROLLOUT = 4, 2, 150, 256


def act(seed, policy, rollouts):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    for _ in range(UPDATES // ACTORS):
        states = torch.randn(ROLLOUT, ARMS)
        with torch.no_grad():
            actions = torch.distributions.Categorical(logits=policy(states)).sample()
        # The arm that pays is the one with the largest feature.
        rollouts.put((states, actions, (actions == states.argmax(1)).float()))


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    context = mp.get_context("spawn")
    policy, rollouts = torch.nn.Linear(ARMS, ARMS), context.Queue(maxsize=2)
    actors = [context.Process(target=act, args=(seed, policy, rollouts), daemon=True) for seed in range(ACTORS)]
    for actor in actors:
        actor.start()

    history = []
    for _ in range(UPDATES):
        states, actions, rewards = rollouts.get(timeout=300)
        log_probabilities = torch.distributions.Categorical(logits=policy(states)).log_prob(actions)
        policy.zero_grad()
        ((rewards - rewards.mean()) * log_probabilities).mean().backward()
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter += 5 * parameter.grad
        history.append(rewards.mean().item())
    for actor in actors:
        actor.join()

    print(f"the actors' reward went from {history[0]:.2f} to {history[-1]:.2f}")
    assert history[0] < 0.5 < 0.75 < history[-1], "the actors did not see the learner's updates"


if __name__ == "__main__":
    main()
