"""Systems that a bundle can add to its members: voting, the tandem and bagged heads."""
